import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.runtime import devices, packing
from jaxdqn.runtime.devices import SHARDED
from tests import toy


def test_mixed_tree_is_one_transfer_and_unpacks_on_every_device():
    rng = np.random.default_rng(0)
    tree = {
        "flags": rng.random(4) < 0.5,  # One byte a row, so that what follows is not aligned.
        "frames": rng.integers(256, size=(4, 4, 3, 3), dtype=np.uint8)[:, 3:],
        "on_device": jnp.arange(4),
        "nothing": None,
        "wide": (rng.integers(-9, 9, size=(4, 2)), rng.normal(size=(3, 4)).T),
    }
    packed = packing.pack_arrays(tree)
    assert [type(leaf) is np.ndarray for leaf in jax.tree.leaves(packed)] == [True, False]
    mesh = devices.make_mesh(toy.make_config(num_devices=min(2, jax.local_device_count())))
    unpacked = devices.compile_data_parallel(
        mesh, packing.PackedArrays.unpack, in_specs=(SHARDED,), out_specs=SHARDED
    )(packed)
    expected = jax.tree.map(jnp.asarray, tree)
    assert toy.are_trees_equal(unpacked, expected)
    assert jax.tree.map(jnp.result_type, unpacked) == jax.tree.map(jnp.result_type, expected)
