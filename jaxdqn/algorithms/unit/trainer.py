"""UNIT (Liu, Breuel & Kautz, 2017): unpaired translation between the frames of two games."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import imageio.v3 as iio
import jax
import numpy as np
from jax.sharding import Mesh

from jaxdqn.algorithms.unit import dataset, image_grids, losses, update
from jaxdqn.algorithms.unit.metrics import compute_translation_score, measure_translation
from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.envs.atari import Episode
from jaxdqn.envs.preprocessing import Preprocessor, estimate_background
from jaxdqn.errors import UserError
from jaxdqn.inference.translator import make_translator, prepare_frames
from jaxdqn.networks.network import Variables
from jaxdqn.networks.unit import build_unit
from jaxdqn.runtime import devices
from jaxdqn.runtime.devices import REPLICATED
from jaxdqn.runtime.rng import make_key, make_rng
from jaxdqn.storage import array_schema, checkpoints, paths
from jaxdqn.storage.metrics import Metrics
from jaxdqn.storage.serialization import Checkpoint
from jaxdqn.training.metric_sums import pop_metric_means
from jaxdqn.training.optimizers import Optimizer

# Whole environments are held out, so no episode is on both sides of the split.
_ENV_COUNT, _TRAINING_ENV_COUNT = 10, 7
_FRAME_STRIDE = 2
_ADAM_B1 = 0.5
_MAX_ITERATIONS_PER_DISPATCH = 50
_EVALUATION_BATCH_SIZE = 16


class UnitTrainer:
    """A step is one iteration.

    Attributes:
        uses_device_loops: Whether several iterations are one dispatch (true on accelerators).
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.uses_device_loops = not devices.is_cpu(mesh)
        optimizer = Optimizer.from_config(config, b1=_ADAM_B1)
        self.spec = update.UpdateSpec(
            unit=build_unit(config, devices.resolve_compute(config, mesh)),
            optimizer=dataclasses.replace(optimizer, weight_decay=config.weight_decay),
            batch_size=config.batch_size // mesh.size,
            training_frame_count=config.unit_frames // _ENV_COUNT * _TRAINING_ENV_COUNT,
            roll=config.unit_roll,
            term_weights=tuple(getattr(config, f"{name}_weight") for name in losses.TERM_NAMES),
            object_weight=config.object_weight,
        )
        self.apply_update, self.loop_updates = (
            devices.compile_data_parallel(
                mesh, function, self.spec, in_specs=REPLICATED, out_specs=REPLICATED, donate=(0,)
            )
            for function in (update.apply_update, update.loop_updates)
        )
        # A dispatch ends at every step at which the loop logs, evaluates or saves.
        periods = (
            config.log_every,
            config.eval_every,
            config.checkpoint_every,
            config.snapshot_every,
        )
        self._dispatch_period = math.gcd(*periods)

    @staticmethod
    def validate_config(config: Config, device_count: int) -> None:
        if not config.source_game:
            raise UserError("--trainer=unit requires --source_game (the game to translate from)")
        if flags := config.format_differing_flags(
            Config(trainer="unit"), ("frame_size", "background")
        ):
            raise UserError(f"--trainer=unit requires {flags}")
        devices.check_divisible(config, device_count, "batch_size")

    @staticmethod
    def get_experience_shapes(config: Config) -> Any:
        frame_count = config.unit_frames // _ENV_COUNT * _ENV_COUNT
        return jax.ShapeDtypeStruct((2, frame_count, FRAME_SIZE, FRAME_SIZE), np.uint8)

    def init(self, checkpoint: Checkpoint | None) -> None:
        config, spec = self.config, self.spec
        make_state = devices.compile_for_platform("", update.make_state, spec.unit, spec.optimizer)
        key = make_key(config.seed, "network")
        if checkpoint:
            shapes = (make_state.eval_shape(key), self.get_experience_shapes(config))
            state, frames = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
            background = np.zeros((2, FRAME_SIZE, FRAME_SIZE), np.uint8)
        else:
            background, frames = map(
                np.stack, zip(*map(self._collect_domain, range(2)), strict=True)
            )
            state = jax.device_get(make_state(key))
        self._state = devices.put_donatable(self.mesh, REPLICATED, state)
        constants = (background, frames, make_key(config.seed, "unit"))
        self._background, self._frames, self._key = devices.put_on_mesh(
            self.mesh, REPLICATED, constants
        )
        if checkpoint:
            self._restore(checkpoint)
        self._logged_step = checkpoint.step if checkpoint else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def advance(self, step: int) -> tuple[int, list[Episode]]:
        # Waiting for the previous dispatch bounds the delay before a signal is handled.
        arguments = (jax.block_until_ready(self._state), self._frames, self._key)
        if not self.uses_device_loops:
            self._state = self.apply_update(*arguments)
            return step + 1, []
        until_boundary = self._dispatch_period - step % self._dispatch_period
        count = min(_MAX_ITERATIONS_PER_DISPATCH, until_boundary, self.config.total_steps - step)
        self._state = self.loop_updates(*arguments, np.int32(count))
        return step + count, []

    def evaluate(self, step: int, agent: Any, on_step: Callable[[], None]) -> tuple[float, Metrics]:
        """Measures the translation of the held-out frames, and writes an image grid of samples."""
        translator = make_translator(self.config, step, agent)
        source, target = np.asarray(self._frames)[:, self.spec.training_frame_count :]
        translated = []
        for start in range(0, len(source), _EVALUATION_BATCH_SIZE):
            on_step()
            translated.append(
                translator.translate_processed(source[start : start + _EVALUATION_BATCH_SIZE])
            )
        metrics = measure_translation(source, np.concatenate(translated), target)
        metrics["score"] = compute_translation_score(metrics)

        source, target = image_grids.select_evenly(source), image_grids.select_evenly(target)
        rows = [source, translator.translate_processed(source)]
        rows += [target, translator.reversed().translate_processed(target)]
        image_grid = image_grids.tile_frames(list(map(image_grids.brighten_frames, rows)))
        directory = paths.parse_path(self.config.workdir) / "samples"
        directory.mkdir(exist_ok=True)
        (directory / f"{step}.png").write_bytes(
            iio.imwrite("<bytes>", image_grid, extension=".png")
        )
        return metrics["score"], {f"eval/{name}": value for name, value in metrics.items()}

    def get_metrics(self, step: int) -> Metrics:
        count, self._logged_step = step - self._logged_step, step
        self._state, means = pop_metric_means(self._state, update.METRIC_NAMES, count)
        return means | {"updates": step, "devices": self.mesh.size}

    def get_state(self) -> array_schema.TrainerState:
        state = self._state
        learner = array_schema.StoredLearner(
            discriminators=state.discriminators,
            adam=array_schema.encode_optimizer(state.optimizer_state, state.update_count),
            discriminator_adam=array_schema.encode_optimizer(
                state.discriminator_optimizer_state, state.update_count
            ),
            frames=self._frames,
        )
        return array_schema.TrainerState(
            Variables(params=state.params, background=self._background), learner, origin={}
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        agent, learner, *_ = checkpoints.restore_state(checkpoint, self.get_state())
        state = self._state
        optimizer_state, update_count = array_schema.decode_optimizer(
            state.optimizer_state, learner["adam"]
        )
        self._state = state._replace(
            params=agent["params"],
            discriminators=learner["discriminators"],
            optimizer_state=optimizer_state,
            discriminator_optimizer_state=array_schema.decode_optimizer(
                state.discriminator_optimizer_state, learner["discriminator_adam"]
            )[0],
            update_count=update_count,
        )
        self._background, self._frames = agent["background"], learner["frames"]

    def _collect_domain(self, domain: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns one game's background and preprocessed frames, the training frames first."""
        config = (self.config.source, self.config)[domain]
        policy = dataset.load_policy(config, domain, config.game)
        rng = make_rng(config.seed, "frames", domain)
        by_env = dataset.record_frames(
            config, policy, rng, _ENV_COUNT, config.unit_frames // _ENV_COUNT, _FRAME_STRIDE
        )
        background, preprocessor = estimate_background(config), Preprocessor.from_config(config)
        return background, np.concatenate(
            [prepare_frames(preprocessor, frames, background) for frames in by_env]
        )
