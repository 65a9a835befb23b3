"""Writes videos and images. A failed write leaves an existing file unchanged."""

import collections
import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image

SUFFIXES = (".gif", ".mp4")
_STEPS_PER_SECOND = 15  # Real time: 60 emulator frames per second, and 4 per step.
_GIF_STEP_MS = 70  # A GIF stores a frame's duration in hundredths of a second, in 16 bits.
_MAX_STEPS_PER_GIF_FRAME = 65_535 * 10 // _GIF_STEP_MS


def write_video(output: Path, screens: Iterable[np.ndarray]) -> None:
    """Writes one video frame per step.

    Args:
        output: A path that ends in one of `SUFFIXES`.
        screens: At least one uint8 [rows, columns, 3] or [rows, columns] array, all of one shape.

    Raises:
        OSError: The video could not be written in full.
    """
    write = _write_gif if output.suffix.lower() == ".gif" else _write_mp4
    with _replace_atomically(output) as temporary_path:
        write(temporary_path, iter(screens))


def write_image(output: Path, image: np.ndarray) -> None:
    """Writes a uint8 [rows, columns] array in the format of the suffix of `output`."""
    with _replace_atomically(output) as temporary_path:
        Image.fromarray(image).save(temporary_path)


@contextlib.contextmanager
def _replace_atomically(output: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `output` if the block raises no exception."""
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=output.parent) as directory:
            temporary_path = Path(directory).resolve() / f"output{output.suffix.lower()}"
            yield temporary_path
            temporary_path.replace(output)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(output)) from error


def _write_gif(path: Path, screens: Iterator[np.ndarray]) -> None:
    images = _make_gif_frames(screens)
    next(images).save(path, save_all=True, append_images=images, loop=0)


def _make_gif_frames(screens: Iterator[np.ndarray]) -> Iterator[Image.Image]:
    """Yields one frame for each run of equal screens, or several if its duration would overflow."""
    for _, equal_screens in itertools.groupby(screens, key=np.ndarray.tobytes):
        [(step_count, screen)] = collections.deque(enumerate(equal_screens, 1), maxlen=1)
        screen = screen.copy()
        for start in range(0, step_count, _MAX_STEPS_PER_GIF_FRAME):
            # Median cut is lossless for up to 256 colours.
            image = Image.fromarray(screen).quantize(method=Image.Quantize.MEDIANCUT)
            duration_steps = min(step_count - start, _MAX_STEPS_PER_GIF_FRAME)
            image.info["duration"] = duration_steps * _GIF_STEP_MS
            yield image
            screen.flat[0] ^= 1  # An invisible change, or Pillow would merge the frames again.


def _write_mp4(path: Path, screens: Iterator[np.ndarray]) -> None:
    """Runs ffmpeg directly, because imageio's writer ignores its exit code."""
    command = [
        *(imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", "-xerror"),
        *("-f", "image2pipe", "-c:v", "ppm", "-framerate", str(_STEPS_PER_SECOND), "-i", "-"),
        # Doubled, because yuv420p stores colour at half resolution.
        *("-vf", "scale=2*iw:2*ih:flags=neighbor", "-c:v", "libx264", "-pix_fmt", "yuv420p"),
        str(path),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as ffmpeg:
        assert ffmpeg.stdin
        with contextlib.suppress(BrokenPipeError):  # ffmpeg has exited, and stderr has the cause.
            for screen in screens:
                Image.fromarray(screen).convert("RGB").save(ffmpeg.stdin, "ppm")
        _, stderr = ffmpeg.communicate()
    if ffmpeg.returncode:
        cause = stderr.decode(errors="replace").partition("\n")[0]
        raise OSError(f"ffmpeg exited with code {ffmpeg.returncode}. {cause}".strip())
