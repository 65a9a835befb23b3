"""The training loop, its callbacks and the optimizers."""
