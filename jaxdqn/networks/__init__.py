"""Torsos and heads."""
