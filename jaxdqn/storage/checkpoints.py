"""Saves, selects, restores and prunes the checkpoints of a run.

`full-STEP` has all the state that a resume needs. `best-STEP` and `snapshot-STEP` have the agent.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.runtime import distributed
from jaxdqn.storage import paths, schema, serialization
from jaxdqn.storage.array_schema import TrainerState
from jaxdqn.storage.schema import AGENT_PART, BEST, FULL, LEARNER_PART, REPLAY_PART, SNAPSHOT
from jaxdqn.storage.serialization import Checkpoint, CorruptCheckpointError

_RETAINED_FULL_COUNT = 2


class CheckpointEntry(NamedTuple):
    """A directory with the name of a checkpoint, committed or not."""

    kind: str
    step: int
    path: Path


class CheckpointManager:
    """The `checkpoints/` directory of the run in `workdir`."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self.directory = workdir / schema.CHECKPOINTS_DIRECTORY

    def list_entries(self) -> list[CheckpointEntry]:
        """Returns every checkpoint directory, including those without a manifest."""
        return [
            CheckpointEntry(match[1], int(match[2]), path)
            for path in paths.list_directory(self.directory)
            if (match := re.fullmatch(rf"({FULL}|{BEST}|{SNAPSHOT})-([0-9]+)", path.name))
        ]

    def list_steps(self, kind: str) -> list[int]:
        """Returns the steps of the committed checkpoints of `kind`, in ascending order."""
        return sorted(
            entry.step
            for entry in self.list_entries()
            if entry.kind == kind and serialization.is_committed(entry.path)
        )

    def get_path(self, kind: str, step: int) -> Path:
        return self.directory / f"{kind}-{step}"

    def open(self, kind: str, step: int) -> Checkpoint:
        return serialization.open_checkpoint(self.get_path(kind, step))

    def open_latest(self, kind: str) -> Checkpoint | None:
        """Returns the newest checkpoint of `kind` whose manifest is valid, if there is one."""
        for step in reversed(self.list_steps(kind)):
            with contextlib.suppress(CorruptCheckpointError):
                return self.open(kind, step)
        return None

    def select(self, selector: str) -> Checkpoint:
        """Opens the checkpoint that `--checkpoint` names.

        Args:
            selector: "latest", a step, or "best": the highest evaluation score. Where the run's
                last steps were trained without evaluation, "best" means "latest".
        """
        kinds = {step: kind for kind in (FULL, BEST, SNAPSHOT) for step in self.list_steps(kind)}
        if not kinds:
            raise UserError(f"{self.workdir} has no checkpoint yet; train it first")
        best_steps = self.list_steps(BEST) if selector == "best" else []
        if best_steps and not self._has_unevaluated_extension(best_steps[-1]):
            return self.open(BEST, best_steps[-1])
        step = int(selector) if selector.isdigit() else max(kinds)
        if step not in kinds:
            raise UserError(
                f"--checkpoint={selector}: {self.workdir} has steps "
                f"{', '.join(map(str, sorted(kinds)))}; give one of them, best or latest"
            )
        return self.open(kinds[step], step)

    def save(
        self, kind: str, step: int, config: Config, state: TrainerState, notes: Mapping[str, Any]
    ) -> None:
        """Writes a checkpoint and prunes older ones. Every host must call it.

        Args:
            kind: `FULL`, `BEST` or `SNAPSHOT`.
            step: The step of `state`. If that checkpoint exists, only its manifest is updated.
            config: The settings of the run.
            state: The arrays, on devices or on the host. Only `FULL` stores more than the agent.
            notes: Values for the manifest; see `schema.Notes`.

        Raises:
            UserError: The agent or the learner has a value that is not finite.
        """
        if not _is_finite((state.agent, state.learner)):
            raise make_divergence_error(step)
        path, settings = self.get_path(kind, step), config.to_settings()
        notes = {**notes, "origin": state.origin}
        if serialization.is_committed(path):
            checkpoint = dataclasses.replace(self.open(kind, step), settings=settings, notes=notes)
            distributed.run_on_primary(lambda: serialization.write_manifest(checkpoint))
            return
        parts = _iterate_parts(state, step) if kind == FULL else [(AGENT_PART, state.agent)]
        serialization.write_checkpoint(path, step, settings, notes, parts)
        distributed.run_on_primary(self._prune)

    def quarantine(self, kind: str, step: int) -> Path:
        """Renames a corrupt checkpoint so that it is not read or pruned. Returns the new path."""
        prefix = f"damaged-{step}" if kind == FULL else f"damaged-{kind}-{step}"
        destination = find_unused_path(self.directory, prefix)
        self.get_path(kind, step).rename(destination)
        return destination

    def _has_unevaluated_extension(self, best_step: int) -> bool:
        """Returns whether the run went on after its last evaluation with `--eval_every=0`."""
        latest = self.open_latest(FULL)
        return (
            latest is not None
            and latest.settings.get("eval_every") == "0"
            and latest.step > max(best_step, latest.notes.get("evaluated_at", 0))
        )

    def _prune(self) -> None:
        full_steps, best_steps = self.list_steps(FULL), self.list_steps(BEST)
        # A resume from a full checkpoint needs the agent that was the best at its step.
        required_best_steps = {
            max((step for step in best_steps if step <= full_step), default=None)
            for full_step in full_steps[-_RETAINED_FULL_COUNT:]
        }
        for step in full_steps[:-_RETAINED_FULL_COUNT]:
            serialization.delete_checkpoint(self.get_path(FULL, step))
        for step in set(best_steps[:-1]) - required_best_steps:
            serialization.delete_checkpoint(self.get_path(BEST, step))


def find_unused_path(directory: Path, prefix: str) -> Path:
    """Returns `directory / PREFIX-N` for the lowest N that does not exist."""
    used_names = {path.name for path in paths.list_directory(directory)}
    names = (f"{prefix}-{index}" for index in itertools.count())
    return directory / next(name for name in names if name not in used_names)


def make_divergence_error(step: int) -> UserError:
    """Returns the error for a loss or a parameter that is NaN or infinite at `step`."""
    return UserError(
        f"training is no longer finite at step {step}, and earlier checkpoints are unchanged; "
        "start a new --workdir with a lower --learning_rate"
    )


def restore_state(checkpoint: Checkpoint, template: TrainerState) -> TrainerState:
    """Reads a full checkpoint onto the devices.

    Args:
        checkpoint: A full checkpoint.
        template: A state with the expected tree, shapes, dtypes and shardings. Its replay, with
            leaves of shape [num_envs, capacity, ...], is donated and filled in place.

    Returns:
        The stored state, sharded like `template`, without `origin`.
    """

    def restore_part(part: str, like: Any) -> Any:
        # On a CPU the device arrays can alias NumPy's memory, which cannot be donated.
        return jax.tree.map(jnp.copy, _put_like(checkpoint.read(part, like), like))

    agent = restore_part(AGENT_PART, template.agent)
    learner = restore_part(LEARNER_PART, template.learner)
    replay = template.replay
    ranges = _list_block_ranges(replay, checkpoint.step)
    parts = [
        (REPLAY_PART.format(start=start), _slice_block.eval_shape(replay, start, length))
        for start, length in ranges
    ]
    with contextlib.closing(checkpoint.read_parts(parts)) as blocks:
        for start, _ in ranges:
            replay = _update_block(replay, _put_like(next(blocks), replay), start)
            jax.block_until_ready(replay)  # Queued blocks would accumulate in memory.
    return TrainerState(agent, learner, replay)


def _put_like(arrays: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda x, target: jax.make_array_from_callback(x.shape, target.sharding, x.__getitem__),
        arrays,
        like,
    )


def _iterate_parts(state: TrainerState, step: int) -> Iterator[tuple[str, Any]]:
    """Yields the replay in blocks, because one copy of all of it would double its memory."""
    yield AGENT_PART, state.agent
    yield LEARNER_PART, state.learner
    for start, length in _list_block_ranges(state.replay, step):
        yield REPLAY_PART.format(start=start), _slice_block(state.replay, start, length)


def _list_block_ranges(replay: Any, step: int) -> list[tuple[int, int]]:
    """Returns the start index and the length of each replay block that has data at `step`."""
    if not (leaves := jax.tree.leaves(replay)):
        return []
    num_envs, capacity = leaves[0].shape[:2]
    length = max(1, schema.REPLAY_BLOCK_BYTES * capacity // sum(leaf.nbytes for leaf in leaves))
    starts = range(0, min(capacity, step // num_envs), length)
    return [(start, min(length, capacity - start)) for start in starts]


@functools.partial(jax.jit, static_argnums=2)
def _slice_block(replay: Any, start: int, length: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, length, axis=1), replay)


@functools.partial(jax.jit, donate_argnums=0)
def _update_block(replay: Any, block: Any, start: int) -> Any:
    return jax.tree.map(
        lambda x, update: jax.lax.dynamic_update_slice_in_dim(x, update, start, axis=1),
        replay,
        block,
    )


def _is_finite(tree: Any) -> bool:
    def is_locally_finite(leaf: Any) -> bool:
        if not isinstance(leaf, jax.Array):
            return bool(np.isfinite(leaf).all())
        shards = leaf.addressable_shards
        return all(np.isfinite(shard.data).all() for shard in shards if shard.replica_id == 0)

    return all(distributed.all_gather(all(map(is_locally_finite, jax.tree.leaves(tree)))))
