"""Packs several NumPy arrays into one host-to-device transfer.

A transfer to a GPU takes about as long for ten bytes as for the frames of a vector step.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class PackedArrays:
    """An argument for a compiled function. It can be sharded by rows, as its contents can."""

    rows: Any  # uint8 [rows, bytes]
    device_leaves: list[Any]  # The leaves that need no transfer, with None for each one in `rows`.
    structure: Any = dataclasses.field(metadata={"static": True})
    layout: tuple[tuple[tuple[int, ...], Any], ...] = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Any:
        """Returns the tree that was packed. Call it inside the compiled function."""
        fields, start = [], 0
        for shape, dtype in self.layout:
            end = start + math.prod(shape) * dtype.itemsize
            fields.append(self.rows[:, start:end].view(dtype).reshape(-1, *shape))
            start = end
        leaves = [fields.pop(0) if leaf is None else leaf for leaf in self.device_leaves]
        return jax.tree.unflatten(self.structure, leaves)


def pack_arrays(tree: Any) -> PackedArrays:
    """Packs a tree whose leaves have equal row counts. At least one must be a NumPy array."""
    leaves, structure = jax.tree.flatten(tree)
    fields = [
        np.ascontiguousarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf in leaves
        if isinstance(leaf, np.ndarray)
    ]
    return PackedArrays(
        rows=np.concatenate([x.reshape(len(x), -1).view(np.uint8) for x in fields], axis=1),
        device_leaves=[None if isinstance(leaf, np.ndarray) else leaf for leaf in leaves],
        structure=structure,
        layout=tuple((x.shape[1:], x.dtype) for x in fields),
    )
