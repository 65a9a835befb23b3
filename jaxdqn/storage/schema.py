"""Format 1: the file names, JSON keys and block size of runs, checkpoints and exports.

Every value and `TypedDict` key here is on users' disks. A new key must be optional, and any other
change needs a new format and a migration. `state.py` has the names of the arrays.
"""

from typing import Any, NotRequired, TypedDict

FORMAT = 1

# The entries of a run directory.
RECORD_FILE = "run.json"
FLAGS_FILE = "config.flags"
METRICS_FILE = "metrics.jsonl"
EXTENSION_FILE = "extension.py"
WANDB_ID_FILE = "wandb_id.txt"
LOCK_FILE = ".lock"
CHECKPOINTS_DIRECTORY = "checkpoints"
SUPERSEDED_DIRECTORY = "superseded"
TENSORBOARD_DIRECTORY = "tensorboard"
PROFILE_DIRECTORY = "profile"

# The kinds of checkpoint. Each is stored in checkpoints/KIND-STEP.
FULL = "full"
BEST = "best"
SNAPSHOT = "snapshot"

# The entries of a checkpoint or an export. Each part is an Orbax checkpoint of named arrays.
MANIFEST = "jaxdqn.json"
AGENT_PART = "agent"
LEARNER_PART = "learner"
REPLAY_PART = "replay-{start}"

# A replay part holds as many indices of every environment as fit in this size.
REPLAY_BLOCK_BYTES = 2**27


class Notes(TypedDict, total=False):
    """The `notes` of a manifest."""

    origin: Any  # The donor or teacher of the initial parameters.
    score: float  # Best checkpoints: the evaluation score.
    # Full checkpoints:
    wall_s: float
    evaluated_at: int  # The step of the last completed evaluation.
    logged_at: int  # The step of the last metrics row.
    recent_scores: list[float]  # The returns of the last 100 training episodes.
    extension_sha256: str


class Manifest(TypedDict):
    """jaxdqn.json. It is written last, so its presence commits the checkpoint."""

    format: int
    step: int
    settings: dict[str, str]  # The text of each flag.
    notes: dict[str, Any]  # See `Notes`.
    checksums: dict[str, int]  # By part: the CRC-32 of its arrays' bytes, in order of name.


class Launch(TypedDict):
    """One start or resume of a run."""

    time: str
    step: int
    commit: str | None
    versions: dict[str, str]
    hardware: dict[str, Any]
    extension_sha256: NotRequired[str]


class RunRecord(TypedDict):
    """run.json."""

    format: int
    origin: Any
    launches: list[Launch]
