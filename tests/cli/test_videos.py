import contextlib
import resource

import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image, ImageSequence

from jaxdqn.cli import play, videos
from jaxdqn.cli.image_labels import add_label
from jaxdqn.main import main
from tests import toy

NOISE = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Makes writes fail as on a full disk, in this process and its children."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_mp4_has_each_screen_at_double_size(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # The reader must not fork.
    colors = [(200, 40, 40), (40, 200, 40), (40, 40, 200)]
    output = tmp_path / "new directory" / "-my video.MP4"
    videos.write_video(output, (np.full((15, 21, 3), color, np.uint8) for color in colors))
    frames = np.array(imageio.mimread(output, format="mp4"))
    assert frames.shape == (3, 30, 42, 3)
    np.testing.assert_allclose(frames[:, 10, 10], colors, atol=8)
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("step_counts", [(3,), (2, 20_000, 1)])
def test_gif_keeps_duration_of_equal_screens(step_counts, tmp_path):
    levels = np.repeat([100, 150, 200][: len(step_counts)], step_counts)
    videos.write_video(tmp_path / "stall.gif", (np.full((2, 2, 3), x, np.uint8) for x in levels))
    actual_levels = []
    with Image.open(tmp_path / "stall.gif") as gif:
        for frame in ImageSequence.Iterator(gif):
            actual_levels += [frame.convert("RGB").getpixel((1, 1))[0]] * (
                frame.info["duration"] // 70
            )
    np.testing.assert_array_equal(actual_levels, levels)


@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
def test_play_on_full_disk_fails_and_keeps_earlier_video(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(play, "render_episode", lambda *_: iter(NOISE))
    output = tmp_path / name
    output.write_bytes(b"earlier video")
    flags = [
        f"--workdir={toy.ROOT}/tests/fixtures/format1/export",
        f"--extension={toy.ROOT}/tests/fixtures/tiny_torso.py",
    ]
    with limit_file_size(50_000):
        assert main(["play", *flags, f"--output={output}"]) == 1
    assert str(output) in capsys.readouterr().err
    assert toy.read_files(tmp_path) == {output: b"earlier video"}


def test_failed_image_write_keeps_earlier_image(tmp_path):
    output = tmp_path / "image.png"
    output.write_bytes(b"earlier image")
    with pytest.raises(OSError, match=r"image\.png"), limit_file_size(50_000):
        videos.write_image(output, NOISE.reshape(-1, 64))
    assert toy.read_files(tmp_path) == {output: b"earlier image"}


@pytest.mark.parametrize("text", ["Pong", "Real MontezumaRevenge, preprocessed"])
def test_label_fits_above_unchanged_image(text):
    image = np.zeros((50, 172), np.uint8)
    labeled = add_label(image, text)
    np.testing.assert_array_equal(labeled[-50:], image)
    assert labeled[:-50].min() < 128 and (labeled[:-50, -1] == 255).all()
