"""Experience replay on the device: states and pure functions."""
