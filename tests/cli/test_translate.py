from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxdqn.cli import translate
from jaxdqn.main import main

GREY_LEVELS = {"Pong": 10, "Tennis": 40}


class FakeTranslator:
    def __init__(self, source="Pong", target="Tennis"):
        self.source, self.target = SimpleNamespace(game=source), SimpleNamespace(game=target)

    def reversed(self):
        return FakeTranslator(self.target.game, self.source.game)

    def process(self, frames):
        return frames + 1

    def translate(self, frames):
        return frames + 2


def record_constant_frames(config, translator, num_envs, length):
    return np.full((length, 84, 84), GREY_LEVELS[translator.source.game], np.uint8)


@pytest.mark.parametrize(("name", "axis"), [("grid.png", 0), ("video.gif", 1)])
def test_translate_shows_four_labeled_views(name, axis, tmp_path, monkeypatch):
    monkeypatch.setattr(translate, "load_command_translator", lambda _: FakeTranslator())
    monkeypatch.setattr(translate, "record_source_frames", record_constant_frames)
    monkeypatch.setattr(translate, "_STEP_COUNT", 8)
    assert main(["translate", f"--workdir={tmp_path}", f"--output={tmp_path / name}"]) == 0
    with Image.open(tmp_path / name) as image:
        views = np.split(np.asarray(image.convert("L")), 4, axis)
    # The preprocessed views are brightened by a square root.
    expected_levels = [10, *np.sqrt(255 * np.array([11, 12, 41])).astype(int)]
    assert [view[100, 100] for view in views] == expected_levels
    assert len({view[:20].tobytes() for view in views}) == 4
