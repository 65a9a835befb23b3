# %% [markdown]
# # Train, plot, transfer and inspect
#
# A percent-format notebook: open it in Jupyter (with Jupytext) or VS Code, or run it as a script.
# It writes under `runs/example/`. The environment variable `EXAMPLE_STEPS` sets each run's length.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import jaxdqn

TOTAL_STEPS = int(os.environ.get("EXAMPLE_STEPS", "60000"))
FLAGS = {
    "total_steps": TOTAL_STEPS,
    "learning_starts": TOTAL_STEPS // 12,
    "log_every": TOTAL_STEPS // 10,
    "eval_every": 0,
}


# %% Train Pong from scratch. A callback sees each row of metrics, and can stop the run.
class StopWhenWinning(jaxdqn.Callback):
    def on_metrics(self, metrics: dict[str, float]) -> bool:
        return metrics.get("train/reward_per_step", 0) > 0.005


config = jaxdqn.load_config(recipe="pong", workdir="runs/example/scratch", **FLAGS)
workdirs = {"scratch": jaxdqn.train(config, callbacks=[StopWhenWinning()])}

# %% Train again, from the first layer of the pretrained Breakout agent.
config = jaxdqn.load_config(
    recipe="pong",
    workdir="runs/example/transfer",
    transfer_from="pretrained:breakout",
    transfer_layers="conv1",
    **FLAGS,
)
workdirs["transfer"] = jaxdqn.train(config, callbacks=[StopWhenWinning()])

# %% Plot both. One seed cannot tell them apart: `jaxdqn study` runs several, and gives an interval.
figure, axes = plt.subplots(layout="constrained")
for name, workdir in workdirs.items():
    rows = jaxdqn.load_metrics(workdir)
    axes.plot(
        [row["step"] for row in rows], [row["train/reward_per_step"] for row in rows], label=name
    )
axes.set(xlabel="Steps", ylabel="Reward per step")
axes.legend()
figure.savefig("runs/example/curves.png")

# %% Show each agent's first-layer filters: a column for each filter, and a row for each frame.
figure, panels = plt.subplots(3, layout="constrained")
for axes, (name, path) in zip(
    panels, {"Breakout": "pretrained:breakout", **workdirs}.items(), strict=True
):
    kernel = np.asarray(jaxdqn.load_agent(path).params["conv1"]["kernel"])
    tiles = np.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)], constant_values=np.nan)
    axes.imshow(tiles.transpose(2, 0, 3, 1).reshape(4 * len(tiles), -1), cmap="coolwarm")
    axes.set_title(name, loc="left")
    axes.set_axis_off()
figure.savefig("runs/example/filters.png")
