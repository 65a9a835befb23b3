"""Refuses to mix runs that a study directory already has with runs of other settings."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

from jaxdqn.config.config import AGENT_FLAGS, OPTIONS, PATH_FLAGS, Config
from jaxdqn.config.recipes import resolve_model_path
from jaxdqn.errors import prefix_errors
from jaxdqn.inference.agent import load_agent
from jaxdqn.inference.translator import load_translator
from jaxdqn.storage.serialization import compute_checksum
from jaxdqn.storage.study_schema import Curve
from jaxdqn.studies import results
from jaxdqn.studies.collection import EVALUATION_OPTIONS
from jaxdqn.studies.expansion import RunSpec

_STAGE_PREFIX = "stage "


class InputFingerprinter:
    """Identifies the files and stages that runs read, wherever the files are."""

    def __init__(self, specs: Mapping[str, RunSpec]) -> None:
        self._specs = specs
        self._compute_checksum = functools.cache(_compute_model_checksum)

    def fingerprint_inputs(self, spec: RunSpec, config: Config) -> dict[str, str]:
        """Returns, by flag, "stage NAME", the checksums of finished agents, or a file's hash."""
        inputs = {}
        for flag in AGENT_FLAGS:
            stage = spec.needs.get(flag)
            if stage and not self._specs[stage].agents:
                inputs[flag] = _STAGE_PREFIX + stage
            elif paths := self._specs[stage].agents if stage else getattr(config, flag):
                # Only a donor and a teacher are read at --checkpoint.
                checkpoint = config.checkpoint if flag in ("transfer_from", "teacher") else "best"
                with prefix_errors(f"--{flag}"):
                    inputs[flag] = ",".join(
                        self._compute_checksum(flag, path, checkpoint, config.extension)
                        for path in ([paths] if isinstance(paths, str) else paths)
                    )
        if config.extension:
            inputs["extension"] = hashlib.sha256(Path(config.extension).read_bytes()).hexdigest()
        return inputs


def _compute_model_checksum(flag: str, path: str, checkpoint: str, extension: str) -> str:
    path = resolve_model_path(path)
    if flag == "translator":
        return str(compute_checksum(load_translator(path).params))
    return str(compute_checksum(load_agent(path, checkpoint, extension).params))


def describe_changes(
    curve: Curve, config: Config, stored_inputs: dict[str, str] | None, inputs: dict[str, str]
) -> list[str]:
    """Describes each way in which a run of `config` would not be comparable with a stored run.

    Args:
        curve: The stored run.
        config: The settings that it would continue with, at any seed.
        stored_inputs: The fingerprints in study.json, if it has them.
        inputs: The fingerprints of `config`.
    """
    expected, actual = results.parse_curve_config(curve).to_settings(), config.to_settings()
    evaluation_options: tuple[str, ...] = EVALUATION_OPTIONS if config.eval_every else ()
    # The period may change, because a report compares runs at the steps that they share.
    if (expected["eval_every"] == "0") != (config.eval_every == 0):
        evaluation_options = ("eval_every",)
    changes = [
        f"--{name}={actual[name]} (it has {expected[name] or 'none'})"
        for name, option in OPTIONS.items()
        if (option.fixed or name in evaluation_options) and name not in {"seed", *PATH_FLAGS}
        if expected[name] != actual[name]
    ]
    if stored_inputs is None:
        flags = _compare_with_origin(curve, inputs)
    else:
        flags = [
            f for f in sorted({*inputs, *stored_inputs}) if inputs.get(f) != stored_inputs.get(f)
        ]
    return changes + [f"a changed --{flag}" for flag in flags]


def _compare_with_origin(curve: Curve, inputs: dict[str, str]) -> list[str]:
    """Returns the flags that contradict the run's own record of its donor and its sources."""
    origins = results.get_input_origins(curve)
    flags = []
    for flag, origin in origins.items():
        fingerprint = inputs.get(flag, "")
        if not (origin and fingerprint):
            is_same = not (origin or fingerprint)
        elif fingerprint.startswith(_STAGE_PREFIX):
            prefix = f"{fingerprint.removeprefix(_STAGE_PREFIX)}-"
            is_same = origin.get("donor", prefix).startswith(prefix)
        else:
            is_same = str(origin.get("checksum", fingerprint)) in fingerprint.split(",")
        if not is_same:
            flags.append(flag)
    return flags
