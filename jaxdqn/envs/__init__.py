"""The emulator and the processing of its frames."""
