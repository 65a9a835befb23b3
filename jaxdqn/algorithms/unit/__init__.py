"""UNIT: its dataset, losses, metrics and trainer."""
