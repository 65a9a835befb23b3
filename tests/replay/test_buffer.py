import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdqn.replay import buffer, priorities

ENV_COUNT, CAPACITY, DISCOUNT = 2, 9, 0.5

Entry = collections.namedtuple("Entry", "frame action reward terminal last")
insert = jax.jit(buffer.insert_step)
gather = jax.jit(buffer.gather_transitions, static_argnums=(2, 3))
sample_uniform = jax.jit(buffer.sample_uniform, static_argnums=(3, 4))
insert_priority = jax.jit(priorities.insert_step, static_argnums=3)

events = st.sampled_from(["step"] * 4 + ["life", "game over", "time limit"])
vector_steps = st.tuples(st.tuples(events, events), st.sampled_from([False] * 9 + [True]))
histories = st.integers(4, 4 * CAPACITY).flatmap(
    lambda n: st.lists(vector_steps, min_size=n, max_size=n)
)


def record_history(history, n_step):
    """Writes a history to a buffer, and to a plain list for each env. Frames are numbered."""
    replay = buffer.make_buffer(ENV_COUNT, CAPACITY, 1, extras=jnp.int32(0))
    priority_state = priorities.make_priorities(ENV_COUNT, CAPACITY, 4)
    lists = [[] for _ in range(ENV_COUNT)]
    for vector_step, (step_events, is_resumed) in enumerate(history):
        if is_resumed and vector_step:
            replay = buffer.truncate_episodes(replay, vector_step)
            for entries in lists:
                entries[-1] = entries[-1]._replace(last=True)
        for env, event in enumerate(step_events):
            number = 100 * env + vector_step + 1
            terminal, last = event in ("life", "game over"), event in ("game over", "time limit")
            lists[env].append(Entry(number, number % 7, float(number), terminal, last))
        frame, *rest = map(np.array, zip(*(entries[-1] for entries in lists), strict=True))
        replay = insert(
            replay,
            vector_step,
            buffer.ReplayState(frame.reshape(ENV_COUNT, 1, 1), *rest, extras=-frame),
        )
        priority_state = insert_priority(
            priority_state, replay, vector_step, n_step, np.arange(ENV_COUNT)
        )
    return replay, priority_state, lists


def get_expected_stack(entries, vector_step):
    episode = []
    for entry in entries[:vector_step]:
        episode = [] if entry.last else [*episode, entry.frame]
    episode.append(entries[vector_step].frame)
    return ([episode[0]] * 3 + episode)[-4:]


def get_expected_transitions(lists, n_step):
    """By (env, index): every transition whose stack and n successors are still stored."""
    transitions = {}
    for env, entries in enumerate(lists):
        for start in range(max(0, len(entries) - CAPACITY + 3), len(entries) - n_step):
            if entries[start].last:
                continue
            reward, discount = 0.0, 1.0
            for end in range(start + 1, start + n_step + 1):
                reward += discount * entries[end].reward
                discount *= 0 if entries[end].terminal else DISCOUNT
                if entries[end].terminal or entries[end].last:
                    break
            transitions[env, start % CAPACITY] = (
                get_expected_stack(entries, start),
                entries[start + 1].action,
                reward,
                discount,
                get_expected_stack(entries, end),
                -entries[start + 1].frame,
            )
    return transitions


@pytest.mark.parametrize("n_step", [1, 3])
@given(history=histories)
def test_samples_match_list_reference(n_step, history):
    replay, priority_state, lists = record_history(history, n_step)
    expected = get_expected_transitions(lists, n_step)

    samples = sample_uniform(replay, len(history), jax.random.key(0), 400, n_step)
    batch = gather(replay, samples, n_step, DISCOUNT)
    batch = batch._replace(s_tm1=batch.s_tm1[..., 0, 0], s_t=batch.s_t[..., 0, 0])
    columns = [np.asarray(column).tolist() for column in (*samples, *batch[:6])]
    sampled = {
        (env, index): tuple(rest)
        for env, index, weight, *rest in zip(*columns, strict=True)
        if weight
    }
    assert sampled == expected
    nonzero_indices = np.argwhere(np.asarray(priority_state.values).reshape(ENV_COUNT, -1))
    assert set(map(tuple, nonzero_indices.tolist())) == expected.keys()


def test_sampling_is_uniform():
    history = [
        (("step", "time limit" if vector_step == 14 else "step"), False)
        for vector_step in range(20)
    ]
    replay, _, lists = record_history(history, 1)
    samples = sample_uniform(replay, 20, jax.random.key(0), 20_000, 1)
    counts = collections.Counter(zip(samples.env.tolist(), samples.start.tolist(), strict=True))
    valid_starts = get_expected_transitions(lists, 1)
    assert samples.weight.mean() > 0.999
    assert [counts[start] for start in valid_starts] == pytest.approx([20_000 / 9] * 9, rel=0.07)


def test_transition_takes_at_most_7100_bytes():
    shapes = jax.eval_shape(
        lambda: (buffer.make_buffer(16, 62_500, 84), priorities.make_priorities(16, 62_500, 256))
    )
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)) <= 7100 * 1_000_000


def test_rows_beyond_int32_index_read_back():
    # 2**31 bytes end at row 304,349 and 2**32 at 608,698. A CPU checks the first, to save memory.
    rows = [304_349] if jax.default_backend() == "cpu" else [304_349, 608_698, 999_999]
    replay = jax.jit(lambda: buffer.make_buffer(1, rows[-1] + 1, 84))()
    write = jax.jit(buffer.insert_step, donate_argnums=0)
    frames = np.random.default_rng(0).integers(256, size=(len(rows), 1, 84, 84), dtype=np.uint8)
    for row, frame in zip(rows, frames, strict=True):
        replay = write(replay, row, buffer.ReplayState(frame, *np.zeros((4, 1))))
    samples = buffer.SampleIndices(np.zeros(len(rows), int), np.array(rows), None)
    assert np.array_equal(gather(replay, samples, 1, 1.0).s_tm1[:, -1], frames[:, 0])
