"""Metrics that updates sum on the device, and that the host reads only when it logs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdqn.storage.metrics import Metrics


def pop_metric_means(state: Any, names: Sequence[str], update_count: int) -> tuple[Any, Metrics]:
    """Returns `state` with its `metric_sums` reset, and their means over `update_count` updates."""
    if not update_count:
        return state, {}
    means = (np.asarray(state.metric_sums) / update_count).tolist()
    return state._replace(metric_sums=state.metric_sums * 0), dict(zip(names, means, strict=True))
