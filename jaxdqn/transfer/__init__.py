"""Transfer learning: the initialization for fine-tuning, and action maps."""
