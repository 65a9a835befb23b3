"""Dimensions of the standard Atari observation (Mnih et al., 2015)."""

STACK_SIZE = 4  # Frames in one observation.
FRAME_SIZE = 84  # Height and width of a standard grayscale frame, in pixels.
ALL_ROWS = (0, FRAME_SIZE)
