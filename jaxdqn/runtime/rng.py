"""Independent random streams derived from one `--seed`."""

import zlib

import numpy as np


def make_rng(seed: int, stream_name: str, *indices: int) -> np.random.Generator:
    """Returns a generator that is independent of every other seed, name and index.

    `stream_name` is hashed into the seed, so renaming a stream changes every run.
    """
    return np.random.default_rng(
        np.random.SeedSequence(seed, spawn_key=(zlib.crc32(stream_name.encode()), *indices))
    )


def make_key(seed: int, stream_name: str, *indices: int) -> np.ndarray:
    """Returns the uint32 [2] data of a JAX key from the same stream as `make_rng`."""
    return make_rng(seed, stream_name, *indices).integers(2**32, size=2, dtype=np.uint32)
