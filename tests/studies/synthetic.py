"""Builds curves, study directories and run directories without training. It imports no JAX."""

import functools
import json

from jaxdqn.config.config import Config
from jaxdqn.config.flagfiles import format_flagfile


@functools.cache
def get_settings(**settings):
    return Config(**{"num_envs": 16} | settings).to_portable_settings()


def make_curve(scores, *, period=100, origin=None, metric="eval/return", seed=0, **settings):
    from jaxdqn.storage.study_schema import Curve

    length_metric = f"{metric.partition('/')[0]}/length"
    rows = [
        {"step": period * n, "wall_s": n, metric: float(score), length_metric: 100 + float(score)}
        for n, score in enumerate(scores, start=1)
    ]
    settings = get_settings(**{"total_steps": period * len(rows)} | settings) | {"seed": str(seed)}
    return Curve(settings, ["jaxdqn 0.1.0"], "a CPU", origin or {}, rows)


def write_study(root, record, curves):
    from jaxdqn.storage.study_schema import write_record
    from jaxdqn.studies.results import save_study_record

    save_study_record(root, record)
    for run, curve in curves.items():
        write_record(root / run.curve_path, curve)


def write_run(workdir, config, rows, origin=None):
    """Writes the files of a run directory that a study or a report reads."""
    workdir.mkdir(parents=True, exist_ok=True)
    hardware = {"devices": ["cpu"], "cores": 1, "processor": "a CPU"}
    launch = {"versions": {"jaxdqn": "0.1.0"}, "commit": None, "hardware": hardware}
    record = {"format": 1, "origin": origin or {}, "launches": [launch]}
    (workdir / "run.json").write_text(json.dumps(record))
    (workdir / "config.flags").write_text(format_flagfile(config))
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
