"""Reads and writes one checkpoint: parts of named arrays in Orbax's format, and a manifest.

Full checkpoints, best agents, snapshots and exports all have this layout.
"""

import collections
import contextlib
import dataclasses
import json
import tempfile
import threading
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdqn.config.parsers import is_bucket_path
from jaxdqn.errors import UserError
from jaxdqn.runtime import distributed
from jaxdqn.storage import paths
from jaxdqn.storage.schema import FORMAT, MANIFEST, Manifest

# One part's checksum and device transfer overlap with another's I/O. Both occupy host memory.
_PARTS_IN_FLIGHT = 2
# TensorStore compresses and decompresses the chunks of an array in parallel.
_CHUNK_BYTES = 2**22
# The status codes with which TensorStore reports a failure of the storage and not of the data.
_IO_STATUS_CODES = (
    "ABORTED",
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
)
# Orbax keeps the current operation's id in a global, so concurrent operations corrupt each other.
_ORBAX_MUTEX = threading.Lock()


class CorruptCheckpointError(UserError):
    """The stored bytes were read, and they are invalid. A failure to read is an `OSError`."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is corrupt ({cause})")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint or export. `schema.Manifest` describes the fields."""

    path: Path
    step: int
    settings: dict[str, str]
    notes: dict[str, Any]
    checksums: dict[str, int]

    def read_arrays(self, part: str) -> dict[str, np.ndarray]:
        """Returns the arrays of `part` by name, after verifying its checksum.

        Raises:
            CorruptCheckpointError: The part is missing or invalid.
            OSError: The storage failed, and the part may be intact.
        """
        path = paths.resolve_path(self.path) / part
        arrays = _load_arrays(path)
        if arrays is None:
            # Orbax reports some I/O errors as missing data. A local copy tells the two apart.
            with tempfile.TemporaryDirectory() as directory:
                paths.copy_tree(path, Path(directory, part))
                if _load_arrays(Path(directory, part)) is not None:
                    raise OSError(f"cannot read {path}, although its files are intact; try again")
            raise CorruptCheckpointError(self.path, f"{part} is missing or cannot be decoded")
        if compute_checksum(arrays) != self.checksums.get(part):
            raise CorruptCheckpointError(self.path, f"{part} fails its checksum")
        return arrays

    def read(self, part: str, like: Any) -> Any:
        """Reads one part as a pytree.

        Args:
            part: The name of the part, such as "agent".
            like: A pytree of arrays or `jax.ShapeDtypeStruct`s that the part must match.

        Returns:
            NumPy arrays with the structure, shapes and dtypes of `like`.
        """
        arrays, expected_arrays = self.read_arrays(part), _flatten_by_name(like)
        # Orbax would accept a wrong shape and cast a wrong dtype.
        for name in sorted(expected_arrays.keys() | arrays.keys()):
            actual = _format_array_type(arrays.get(name))
            expected = _format_array_type(expected_arrays.get(name))
            if actual != expected:
                raise UserError(f"{self.path} has {actual} for {name}; expected {expected}")
        leaves = [arrays[name] for name in expected_arrays]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def read_parts(self, parts: Iterable[tuple[str, Any]]) -> Generator[Any]:
        """Yields `read(part, like)` for each pair, reading ahead while the caller uses a result."""
        return _map_with_lookahead(self.read, parts)


def write_checkpoint(
    path: Path,
    step: int,
    settings: dict[str, str],
    notes: dict[str, Any],
    parts: Iterable[tuple[str, Any]],
) -> None:
    """Writes a checkpoint, and returns once it is committed. Every host must call it.

    Args:
        path: A directory that does not exist yet. It is removed again if the write fails.
        step: The step of the state.
        settings: The text of each flag.
        notes: Further JSON values; see `schema.Notes`.
        parts: Pairs of a part's name and its pytree of arrays. They are consumed incrementally.
    """

    def write_part(part: str, tree: Any) -> tuple[str, int]:
        return part, _write_part(path / part, tree)

    distributed.run_on_primary(lambda: path.mkdir(parents=True))
    try:
        checksums = dict(_map_with_lookahead(write_part, parts))
        checkpoint = Checkpoint(path, step, settings, notes, checksums)
        distributed.run_on_primary(lambda: write_manifest(checkpoint))
    except BaseException:
        # The loss of another host can raise an error after the commit.
        with contextlib.suppress(OSError):
            if not is_committed(path):
                paths.remove_directory(path)
        raise


def write_manifest(checkpoint: Checkpoint) -> None:
    """Commits `checkpoint`, or replaces its manifest."""
    manifest: Manifest = {
        "format": FORMAT,
        "step": checkpoint.step,
        "settings": checkpoint.settings,
        "notes": checkpoint.notes,
        "checksums": checkpoint.checksums,
    }
    paths.write_text_atomic(checkpoint.path / MANIFEST, json.dumps(manifest, indent=1) + "\n")


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the manifest of the checkpoint or export in `path`."""
    manifest = read_record(path / MANIFEST)
    try:
        return Checkpoint(
            path,
            step=int(manifest["step"]),
            settings=dict(manifest["settings"]),
            notes=dict(manifest["notes"]),
            checksums=dict(manifest["checksums"]),
        )
    except (KeyError, TypeError, ValueError):
        raise CorruptCheckpointError(path, f"{MANIFEST} is incomplete") from None


def read_record(path: Path) -> dict[str, Any]:
    """Reads a JSON object with a `format` key, and refuses a format newer than `FORMAT`."""
    content = path.read_bytes()
    try:
        record = dict(json.loads(content))
        version = int(record["format"])
    except (KeyError, TypeError, ValueError):
        raise CorruptCheckpointError(path.parent, f"{path.name} cannot be parsed") from None
    if version > FORMAT:
        raise UserError(
            f"{path.parent} has format {version} and this jaxdqn reads up to format {FORMAT}; "
            "upgrade jaxdqn"
        )
    return record


def compute_checksum(tree: Any) -> int:
    """Returns the CRC-32 of the bytes of a pytree's arrays, in order of name."""
    checksum = 0
    for _, array in sorted(_flatten_by_name(tree).items()):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def is_committed(path: Path) -> bool:
    """Returns whether the directory `path` has a manifest."""
    return paths.is_file(path / MANIFEST)


def delete_checkpoint(path: Path) -> None:
    """Deletes the manifest first, so that a partly deleted checkpoint is not committed."""
    (path / MANIFEST).unlink(missing_ok=True)
    paths.remove_directory(path)


def _map_with_lookahead[Result](
    function: Callable[[str, Any], Result], parts: Iterable[tuple[str, Any]]
) -> Generator[Result]:
    """Yields `function(name, tree)` in order, with up to `_PARTS_IN_FLIGHT` calls in threads."""
    if distributed.get_host_count() > 1:  # Hosts must issue their collectives in the same order.
        yield from (function(*part) for part in parts)
        return
    futures: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(_PARTS_IN_FLIGHT) as executor:
        for part in parts:
            futures.append(executor.submit(function, *part))
            if len(futures) == _PARTS_IN_FLIGHT:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


@contextlib.contextmanager
def _use_orbax() -> Iterator[Any]:
    """Yields Orbax's API for exclusive use. The import is slow, so it waits until needed."""
    with _ORBAX_MUTEX:
        from orbax.checkpoint import v1 as ocp

        yield ocp


def _save_arrays(ocp: Any, path: Path, arrays: dict[str, Any]) -> None:
    def choose_chunks(_: Any, array: Any) -> Any:
        # Only the first axis is split: a prime length on another would give tiny chunks.
        if array.ndim < 2 or array.nbytes <= _CHUNK_BYTES:
            return None
        return ocp.options.ArrayOptions.Saving.StorageOptions(
            chunk_byte_size=max(_CHUNK_BYTES, array.nbytes // array.shape[0]), shard_axes=(0,)
        )

    context = ocp.Context()
    context.array.saving.scoped_storage_options_creator = choose_chunks
    context.memory.deepcopy_host_arrays = False  # Only an asynchronous save needs the copy.
    with context:
        ocp.save(str(paths.resolve_path(path)), arrays)


def _load_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Returns the arrays of a part, or None if Orbax fails without naming an I/O error."""
    with _use_orbax() as ocp:
        try:
            # Without NumPy targets, Orbax would look for the devices that saved the arrays.
            metadata = ocp.metadata(str(path)).metadata
            targets = {name: np.empty(x.shape, x.dtype) for name, x in metadata.items()}
            return dict(ocp.load(str(path), targets))
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore have no exception type for bad data.
            if _is_io_error(error):
                raise OSError(f"cannot read {path}: {_summarize_error(error)}") from error
            return None


def _is_io_error(error: BaseException | None) -> bool:
    if error is None or isinstance(error, FileNotFoundError | NotADirectoryError):
        return False
    is_direct = isinstance(error, OSError) or str(error).startswith(_IO_STATUS_CODES)
    return is_direct or _is_io_error(error.__cause__)


def _summarize_error(error: Exception) -> str:
    """Returns the message without the bracketed diagnostics that TensorStore appends."""
    return str(error).split(" [")[0] or type(error).__name__


def _write_part(path: Path, tree: Any) -> int:
    """Writes one part and returns its checksum. Each host writes its own shards."""
    arrays = {
        name: array if _is_sharded_over_hosts(array) else np.asarray(array)
        for name, array in _flatten_by_name(tree).items()
    }
    with _use_orbax() as ocp:
        try:
            _save_arrays(ocp, path, arrays)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # TensorStore raises ValueError, and gcsfs HttpError.
            raise OSError(f"cannot write {path}: {_summarize_error(error)}") from error
    # Orbax's marker contains the absolute path, which a shared agent must not disclose. In a
    # bucket a second write would exceed the rate limit, and agents are shared by local export.
    if not is_bucket_path(path):
        distributed.run_on_primary(lambda: (path / "commit_success.txt").write_bytes(b""))
    if distributed.get_host_count() == 1:
        return compute_checksum(arrays)
    return _compute_distributed_checksum(arrays)


def _compute_distributed_checksum(arrays: dict[str, Any]) -> int:
    """Returns the checksum of the global arrays without transferring shards between hosts.

    A CRC is affine: crc(a ^ b) = crc(a) ^ crc(b) ^ crc(zeros).
    """
    local_arrays = {name: np.zeros(array.shape, array.dtype) for name, array in arrays.items()}
    checksum = zeros_checksum = compute_checksum(local_arrays)
    for name, array in arrays.items():
        if _is_sharded_over_hosts(array):
            for shard in array.addressable_shards:
                local_arrays[name][shard.index] = shard.data
        elif distributed.is_primary():
            local_arrays[name] = array
    for host_checksum in distributed.all_gather(compute_checksum(local_arrays)):
        checksum ^= host_checksum ^ zeros_checksum
    return checksum


def _is_sharded_over_hosts(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def _flatten_by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(keys, simple=True, separator="."): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def _format_array_type(array: Any) -> str:
    return "no array" if array is None else f"{np.dtype(array.dtype)}{list(array.shape)}"
