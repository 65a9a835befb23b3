import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from jaxdqn import Config, UserError
from jaxdqn.storage import schema
from jaxdqn.storage.array_schema import TrainerState
from jaxdqn.storage.checkpoints import CheckpointManager, restore_state
from jaxdqn.storage.schema import BEST, FULL, SNAPSHOT
from jaxdqn.storage.serialization import CorruptCheckpointError, write_checkpoint
from tests import toy


def make_state(value=0.0, replay=None):
    agent, learner = {"w": np.full(3, value, np.float32)}, {"count": np.int32(value > 0)}
    return jax.device_put(TrainerState(agent, learner, replay))


def make_replay(insert_count):
    """Returns 2 envs x 10 indices, of 24 bytes for each index."""
    values = np.arange(1, 21).reshape(2, 10) * (np.arange(10) < insert_count)
    frames = np.repeat(values[..., None], 8, axis=-1)
    return {"frame": frames.astype(np.uint8), "reward": values.astype(np.float32)}


@pytest.fixture
def manager(tmp_path):
    return CheckpointManager(tmp_path)


@pytest.mark.parametrize(
    ("insert_count", "starts"),
    [(0, []), (1, [0]), (4, [0, 3]), (10, [0, 3, 6, 9]), (11, [0, 3, 6, 9])],
)
def test_replay_round_trips_in_blocks(manager, monkeypatch, insert_count, starts):
    monkeypatch.setattr(schema, "REPLAY_BLOCK_BYTES", 3 * 24)
    state = make_state(1.0, make_replay(insert_count))
    manager.save(FULL, 2 * insert_count, Config(), state, {})
    checkpoint = manager.open(FULL, 2 * insert_count)
    assert toy.are_trees_equal(restore_state(checkpoint, make_state(0.0, make_replay(0))), state)
    assert list(checkpoint.checksums) == ["agent", "learner", *(f"replay-{i}" for i in starts)]


def test_parts_are_consumed_incrementally(tmp_path):
    unwritten_counts = []

    def iterate_parts():
        for index in range(8):
            unwritten_counts.append(index - len(list(tmp_path.glob("saved/part?"))))
            yield f"part{index}", {"x": np.zeros(1)}

    write_checkpoint(tmp_path / "saved", 0, {}, {}, iterate_parts())
    assert max(unwritten_counts) <= 1


@pytest.mark.parametrize("num_envs", [1, 2])
def test_large_array_is_chunked_by_environment(tmp_path, num_envs):
    frames = np.zeros((num_envs, 601, 84, 84), np.uint8)
    write_checkpoint(tmp_path / "saved", 0, {}, {}, [("replay", {"frame": frames})])
    metadata = ocp.metadata(tmp_path / "saved/replay").metadata["frame"]
    assert metadata.storage_metadata.chunk_shape == (1, *frames.shape[1:])


def test_donation_after_a_save_does_not_change_it(manager):
    state = TrainerState({"w": jnp.ones(2 * 10**6)}, {"count": jnp.array(1)})
    manager.save(FULL, 1, Config(), state, {})
    updated = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(state)
    assert (np.asarray(restore_state(manager.open(FULL, 1), updated).agent["w"]) == 1).all()


def test_plain_orbax_reads_an_agent(manager):
    agent = {"params": {"conv1": {"bias": np.arange(3.0)}}}
    manager.save(BEST, 7, Config(), TrainerState(agent, None), {})
    arrays = ocp.load(manager.workdir / "checkpoints/best-7/agent")
    np.testing.assert_array_equal(arrays["params.conv1.bias"], [0, 1, 2])


def test_pruning_keeps_two_full_checkpoints_their_best_agents_and_snapshots(manager):
    saves = [(BEST, 1), (FULL, 1), (SNAPSHOT, 1), (BEST, 2), (FULL, 3), (BEST, 4), (BEST, 5)]
    for kind, step in [*saves, (FULL, 6), (BEST, 7), (BEST, 8)]:
        manager.save(kind, step, Config(), make_state(), {})
    assert [manager.list_steps(kind) for kind in (FULL, BEST, SNAPSHOT)] == [[3, 6], [2, 5, 8], [1]]
    assert [manager.select(selector).step for selector in ("best", "latest", "1")] == [8, 8, 1]
    with pytest.raises(UserError, match=r"--checkpoint=4: .* 1, 2, 3, 5, 6, 8"):
        manager.select("4")


def test_non_finite_state_is_not_saved(manager):
    with pytest.raises(UserError, match="no longer finite"):
        manager.save(FULL, 2, Config(), make_state(np.nan), {})
    assert manager.list_entries() == []


@pytest.mark.parametrize("like", [np.zeros(4, np.float32), np.zeros(3, np.int32)])
def test_other_shape_or_dtype_is_refused(manager, like):
    manager.save(BEST, 1, Config(), make_state(), {})
    with pytest.raises(UserError, match=r"float32\[3\] for w"):
        manager.open(BEST, 1).read("agent", {"w": like})


def test_flipped_bit_is_corruption(manager):
    noise = {"w": np.random.default_rng(0).integers(256, size=50_000, dtype=np.uint8)}
    manager.save(BEST, 1, Config(), TrainerState(noise, None), {})
    path, data = max(toy.read_files(manager.directory).items(), key=lambda item: len(item[1]))
    path.write_bytes(data[:25_000] + bytes([data[25_000] ^ 1]) + data[25_001:])
    with pytest.raises(CorruptCheckpointError):
        manager.open(BEST, 1).read("agent", noise)
