"""Draws the first-layer filters of a donor and of an agent fine-tuned from it.

python experiments/draw_filters.py DONOR FINE_TUNED PICTURE.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import jaxdqn


def main(donor_path: str, tuned_path: str, output_path: str) -> None:
    donor, tuned = jaxdqn.load_agent(donor_path), jaxdqn.load_agent(tuned_path, "latest")
    before, after = (np.asarray(agent.params["conv1"]["kernel"]) for agent in (donor, tuned))
    panels = {
        f"Before: {donor.config.game}, {donor.step:,} steps": before,
        f"After: {tuned.step:,} steps of {tuned.config.game}": after,
        "The change, on the same scale": after - before,
    }
    limit = np.abs([before, after]).max()
    figure = Figure(figsize=(7, 6.2), layout="constrained")
    for axes, (title, kernel) in zip(figure.subplots(3), panels.items(), strict=True):
        # A column for each filter and a row for each frame, with a gap around every tile.
        tiles = np.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)], constant_values=np.nan)
        image_grid = tiles.transpose(2, 0, 3, 1).reshape(tiles.shape[2] * tiles.shape[0], -1)
        axes.imshow(image_grid, cmap="coolwarm", vmin=-limit, vmax=limit)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_axis_off()
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
