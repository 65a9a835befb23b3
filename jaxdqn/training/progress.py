"""Progress on stderr: a bar on a terminal, and one line for each metrics row elsewhere."""

import collections
import sys
from statistics import fmean
from typing import Self

from tqdm import tqdm

from jaxdqn.config.config import Config
from jaxdqn.runtime.console import log_message
from jaxdqn.storage.metrics import Metrics
from jaxdqn.training.callbacks import Callback

_RECENT_EPISODE_COUNT = 10


class Progress:
    """A bar that starts at `step` of `total` steps. It is visible only on a terminal."""

    def __init__(self, step: int, total: int) -> None:
        self._step, self._total = step, total
        self.is_visible = sys.stderr.isatty()
        self._bar = tqdm(
            initial=step,
            total=total,
            unit=" steps",
            unit_scale=True,
            smoothing=0.02,
            mininterval=0.5,
            dynamic_ncols=True,
            disable=not self.is_visible,
        )

    def move_to(self, step: int) -> None:
        step = min(step, self._total)
        self._bar.update(step - self._step)
        self._step = step

    def set_suffix(self, text: str) -> None:
        self._bar.set_postfix_str(text)

    def close(self) -> None:
        self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ProgressDisplay(Callback):
    """Shows the step, the rate, a recent score and the result of each evaluation."""

    def on_start(self, config: Config, step: int) -> None:
        self._total_steps = config.total_steps
        self._progress = Progress(step, config.total_steps)
        self._recent_returns: collections.deque[float] = collections.deque(
            maxlen=_RECENT_EPISODE_COUNT
        )

    def on_step(self, step: int) -> None:
        self._progress.move_to(step)

    def on_metrics(self, metrics: Metrics) -> None:
        if "train/return" in metrics:  # Each episode counts with the mean return of its row.
            self._recent_returns.extend([metrics["train/return"]] * int(metrics["train/episodes"]))
        score = f"score {fmean(self._recent_returns):.1f}" if self._recent_returns else ""
        self._progress.set_suffix(score)
        step = metrics["step"]
        if not self._progress.is_visible and (rate := metrics.get("steps_per_s")):
            remaining = tqdm.format_interval(max(0, self._total_steps - step) / rate)
            fields = [f"step {step:,}", f"{rate:,.0f} steps/s", score, f"{remaining} left"]
            log_message("  ".join(filter(None, fields)))
        if result := _format_evaluation(metrics):
            log_message(f"Evaluation at step {step:,}: {result}")

    def on_end(self, step: int) -> None:
        self._progress.close()


def _format_evaluation(metrics: Metrics) -> str:
    values = {
        name.removeprefix("eval/"): value
        for name, value in metrics.items()
        if name.startswith("eval/")
    }
    if not {"return", "episodes"} <= values.keys():
        return ", ".join(f"{name} {value:.3g}" for name, value in values.items())
    truncated = f", {values['truncated']} truncated" if values.get("truncated") else ""
    return f"{values['return']:.1f} over {values['episodes']} episodes{truncated}"
