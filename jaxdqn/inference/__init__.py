"""Trained agents and translators: loading, evaluation and export."""
