"""The `translate` command: shows translated frames beside frames of both real games."""

from pathlib import Path

import numpy as np

from jaxdqn.algorithms.unit import image_grids
from jaxdqn.cli import videos
from jaxdqn.cli.image_labels import add_label
from jaxdqn.cli.translator_loading import load_command_translator, record_source_frames
from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.runtime.console import log_message

_STEP_COUNT = 450  # 30 seconds of video.


def run(config: Config, given_flags: set[str]) -> None:
    output = Path(config.output)
    is_video = output.suffix.lower() in videos.SUFFIXES
    if not is_video and output.suffix.lower() != ".png":
        raise UserError(f"--output={config.output}: name a .png, .gif or .mp4 file")
    translator = load_command_translator(config)
    inverse = translator.reversed()
    source_frames, target_frames = (
        record_source_frames(config, direction, 1, _STEP_COUNT)
        for direction in (translator, inverse)
    )
    if not is_video:
        source_frames, target_frames = map(
            image_grids.select_evenly, (source_frames, target_frames)
        )

    source, target = translator.source.game, translator.target.game
    rows = {
        source: source_frames,
        f"{source}, preprocessed": image_grids.brighten_frames(translator.process(source_frames)),
        f"Translated to {target}": image_grids.brighten_frames(translator.translate(source_frames)),
        f"Real {target}, preprocessed": image_grids.brighten_frames(inverse.process(target_frames)),
    }

    def draw_rows(indices: slice) -> list[np.ndarray]:
        return [add_label(image_grids.tile_frames([rows[label][indices]]), label) for label in rows]

    if is_video:
        screens = (np.hstack(draw_rows(slice(step, step + 1))) for step in range(_STEP_COUNT))
        videos.write_video(output, screens)
    else:
        videos.write_image(output, np.vstack(draw_rows(slice(None))))
    log_message(f"Wrote {output}: {'; '.join(rows)}")
