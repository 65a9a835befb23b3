"""A trainer without a network or an emulator, for tests of the loop and the run directory."""

import jax
import numpy as np

import jaxdqn
from jaxdqn.envs.atari import Episode
from jaxdqn.storage import checkpoints, paths
from jaxdqn.storage.array_schema import TrainerState
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.training.loop import run_training_loop

STEP_SIZE = 10
SETTINGS = {"num_envs": STEP_SIZE, "total_steps": 80, "log_every": 20, "eval_every": 0}
# The best score is neither the first nor the last.
SCORES = {20: 1.0, 40: 5.0, 60: 2.0, 80: 3.0}


class FakeTrainer:
    """Its one parameter equals the step, and each step ends an episode whose return is the step.

    `on_advance(step)` and `on_evaluate(step, on_step)` let a test act at those moments.
    """

    def __init__(self, scores=SCORES, on_advance=None, on_evaluate=None):
        self.scores, self.on_advance, self.on_evaluate = scores, on_advance, on_evaluate

    def init(self, checkpoint):
        agent = {"params": {"weight": np.zeros(3, np.float32)}}
        replay = {"value": np.zeros((STEP_SIZE, 4), np.int32)}
        state = TrainerState(*jax.device_put((agent, {"count": np.int32(0)}, replay)))
        if checkpoint:
            state = checkpoints.restore_state(checkpoint, state)
        self.agent, self.learner, self.replay = jax.tree.map(np.array, tuple(state[:3]))

    def advance(self, step):
        # In place, like a donated buffer, so that a missing copy shows.
        self.agent["params"]["weight"] += STEP_SIZE
        self.learner["count"] += 1
        step += STEP_SIZE
        if self.on_advance:
            self.on_advance(step)
        return step, [Episode(float(step), STEP_SIZE, False)]

    def evaluate(self, step, agent, on_step):
        if self.on_evaluate:
            self.on_evaluate(step, on_step)
        on_step()
        score = self.scores.get(step, 0.0)
        return score, {"eval/return": score, "eval/weight": float(agent["params"]["weight"][0])}

    def get_metrics(self, step):
        return {"updates": int(self.learner["count"]), "train/reward_per_step": 0.5}

    def get_state(self):
        return TrainerState(self.agent, self.learner, self.replay, {})

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


def train_fake(workdir, trainer=None, callbacks=(), background=False, **changes):
    """Runs the real loop with a `FakeTrainer`, and returns `workdir`."""
    config = jaxdqn.Config(**SETTINGS | changes, workdir=workdir)
    trainer = trainer or FakeTrainer()
    run_training_loop(config, trainer, "", {}, callbacks, evaluate_in_background=background)
    return workdir


def list_logged_steps(workdir):
    return [row["step"] for row in load_metrics(workdir)]


def list_checkpoint_names(workdir):
    return [path.name for path in paths.list_directory(paths.parse_path(workdir) / "checkpoints")]


def read_weight(checkpoint):
    return checkpoint.read_arrays("agent")["params.weight"][0]
