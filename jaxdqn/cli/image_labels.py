"""Text labels for grayscale images."""

import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_LABEL_HEIGHT, _MARGIN, _FONT_SIZE = 22, 4, 14


def add_label(image: np.ndarray, text: str) -> np.ndarray:
    """Returns a uint8 [height, width] image below a strip with `text`, which shrinks to fit."""
    return np.vstack([_draw_label(text, image.shape[1]), image])


@functools.cache
def _draw_label(text: str, width: int) -> np.ndarray:
    text_width = ImageFont.load_default(_FONT_SIZE).getlength(text)
    font = ImageFont.load_default(int(_FONT_SIZE * min(1, (width - 2 * _MARGIN) / text_width)))
    label = Image.new("L", (width, _LABEL_HEIGHT), color=255)
    ImageDraw.Draw(label).text((_MARGIN, _LABEL_HEIGHT / 2), text, fill=0, font=font, anchor="lm")
    return np.asarray(label)
