import jax
import numpy as np
import pytest

from jaxdqn import UserError
from jaxdqn.algorithms.dqn.student_loss import StudentLoss, displace_bottom_rows
from jaxdqn.networks.heads import NetworkOutputs
from jaxdqn.replay.buffer import Transitions
from tests import toy

BATCH = Transitions(
    s_tm1=None,
    a_tm1=np.array([1]),
    r_t=np.array([1.0]),
    discount_t=np.array([0.5]),
    s_t=None,
    extras={"q_tm1": np.array([[3.0, 6.0, 9.0]]), "value_t": np.array([4.0])},
)


def make_loss(**flags):
    """The student's actions are FIRE, UPFIRE, RIGHTFIRE, LEFTFIRE and DOWNFIRE."""
    return StudentLoss.from_config(toy.make_config(**toy.PRETRAIN | flags))


def compute_gradient(student_loss, q_values):
    def compute_loss(q_values):
        return student_loss(lambda _: NetworkOutputs(q_values), None, BATCH).loss.sum()

    return jax.grad(compute_loss)(q_values)[0]


@pytest.mark.parametrize(
    ("distil", "expected"), [(False, [0, 0, 0, -6, 0]), (True, [-2, 0, -6, -4, 0])]
)
def test_only_mapped_actions_get_gradient(distil, expected):
    gradient = compute_gradient(make_loss(distil=distil), np.zeros((1, 5)))
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("action_map", "probabilities"),
    [
        ("NOOP:FIRE,RIGHT:LEFTFIRE,LEFT:RIGHTFIRE", [1 / 7, 0, 4 / 7, 2 / 7, 0]),
        ("NOOP:FIRE,RIGHT:FIRE,LEFT:RIGHTFIRE", [3 / 7, 0, 4 / 7, 0, 0]),
    ],
)
def test_policy_target_covers_every_student_action(action_map, probabilities):
    student_loss = make_loss(distil_temperature=3 / np.log(2), action_map=action_map)
    gradient = compute_gradient(student_loss, 0.3 * np.array([probabilities]) + 2.5)
    np.testing.assert_allclose(gradient, np.ones(5), rtol=1e-5)


def test_mirroring_exchanges_left_and_right():
    stacks = np.zeros((2, 4, 42, 42), np.uint8)
    stacks[..., 0] = 1
    observed = []

    def move_toward_object(stacks):
        observed.append(stacks)
        right, left = stacks[:, 0, 0, -1], stacks[:, 0, 0, 0]
        return NetworkOutputs(np.stack([0 * left, 0 * left, right, left, 0 * left], 1))

    batch = BATCH._replace(s_tm1=stacks, extras={"q_tm1": np.array([[0.0, 1.0, 0.0]] * 2)})
    outputs = make_loss(mirror=True)(move_toward_object, None, batch)
    np.testing.assert_array_equal(observed[0], [stacks[0], stacks[1, ..., ::-1]])
    np.testing.assert_array_equal(outputs.loss, [0, 0])


def test_only_bottom_rows_move_and_frames_of_a_stack_move_together():
    stacks = np.zeros((200, 4, 42, 42), np.uint8)
    stacks[:, :, 32, 0], stacks[:, :, 40, 20] = 100, 50
    moved = np.asarray(displace_bottom_rows(stacks, 9, jax.random.key(0)))
    assert (moved == moved[:, :1]).all()
    assert (moved[:, 0, 32, 0] == 100).all()
    assert (moved[:, 0].sum((1, 2)) == 150).all()
    _, rows, columns = np.nonzero(moved[:, 0] == 50)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (27, 40, 6, 33)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"distil": False, "distil_temperature": 0.1}, "requires --distil_temperature=0"),
        ({"opponent_rows": 22}, "exceeds half of --frame_size=42"),
        (
            {"mirror": True, "action_set": "FIRE,LEFTFIRE,RIGHTFIRE,UPLEFT"},
            "--mirror requires UPRIGHT in --action_set",
        ),
    ],
    ids=str,
)
def test_contradictory_flags_are_refused(flags, expected_message):
    with pytest.raises(UserError, match=expected_message):
        make_loss(**flags)
