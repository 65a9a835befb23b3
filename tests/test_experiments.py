import dataclasses
from collections import Counter

import jax
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.config.flagfiles import read_flagfile
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.options.learning import DqnOptions, ImpalaOptions, LearningOptions
from jaxdqn.config.options.network import NetworkOptions, PreprocessingOptions
from jaxdqn.config.options.translation import UnitOptions
from jaxdqn.config.parsers import get_breakpoints
from jaxdqn.networks.network import build_network
from jaxdqn.networks.unit import build_unit
from tests import toy

EXPERIMENTS = toy.ROOT / "experiments"
PAPER = EXPERIMENTS / "he_yang_shen"

CLASSIC_DEFAULTS = {
    "mode": None,
    "difficulty": None,
    "fire_on_reset": True,
    "head": "scalar",
    "layer_norm": False,
    "noisy": False,
    "munchausen": False,
    "augmentation": False,
    "optimizer": "adam",
    "gradient_steps": 1,
}
# They are automatic, or belong to a component that is off.
INACTIVE_OPTIONS = {
    *("max_screen_rows", "action_encoding", "priority_exponent", "importance_exponent"),
    *("layer_norm_scope", "noisy_sigma", "num_atoms", "v_min", "v_max", "num_quantiles"),
    *("num_tau_samples", "num_acting_tau_samples"),
    *("munchausen_alpha", "munchausen_temperature", "munchausen_network"),
}
PROTOCOL = {
    "action_set": "minimal",
    "sticky_actions": 0,
    "life_signal": True,
    "noop_max": 30,
    "max_episode_steps": 27_000,
    "frame_size": 84,
    "background": "keep",
    "crop": (0, 84),
    "rotation": 0,
    "one_game": False,
    "pixel_scale": 255,
    "discount": 0.99,
}
DQN = PROTOCOL | {
    "trainer": "dqn",
    "num_envs": 16,
    "double_q": True,
    "dueling": True,
    "n_step": 1,
    "prioritized": False,
    "loss": "huber",
    "batch_size": 32,
    "update_every": 4,
}
CONV4 = DQN | {
    "network": "conv4",
    "clip_rewards": False,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 0,
    "replay_capacity": 1_000_000,
    "learning_starts": 50_000,
    "target_every": 10_000,
    "epsilon": ((50_000, 1), (1_050_000, 0.1), (30_000_000, 0.01)),
}
CONV3 = DQN | {
    "network": "conv3",
    "clip_rewards": True,
    "adam_epsilon": 1.5e-4,
    "max_grad_norm": 40,
    "replay_capacity": 50_000,
    "learning_starts": 10_000,
    "target_every": 8_000,
    "epsilon": ((0, 1), (200_000, 0.01)),
}
IMPALA = PROTOCOL | {
    "trainer": "impala",
    "network": "conv3",
    "clip_rewards": True,
    "num_actors": 128,
    "num_envs": 640,
    "unroll_length": 50,
    "batch_size": 500,
    "value_weight": 0.5,
    "entropy_weight": 0.01,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 40,
}
# Shared settings, game, learning rate, steps.
SCRATCH = {
    "conv4_pong": (CONV4, "Pong", 2.5e-4, 5_000_000),
    "conv4_breakout": (CONV4, "Breakout", 1e-5, 10_000_000),
    "conv3_pong": (CONV3, "Pong", 1e-4, 1_600_000),
    "conv3_breakout": (CONV3, "Breakout", 6.25e-5, 3_500_000),
    "impala_pong": (IMPALA, "Pong", 5e-4, 10_000_000),
    "impala_breakout": (IMPALA, "Breakout", ((0, 5e-4), (20_000_000, 0)), 20_000_000),
}
# Donor, layers, checkpoint.
ARMS = {
    "conv4_pong_conv1": ("conv4_breakout", "conv1", "best"),
    "conv4_pong_all": ("conv4_breakout", "convolutions", "best"),
    "conv4_breakout_conv1": ("conv4_pong", "conv1", "best"),
    "conv4_breakout_all": ("conv4_pong", "convolutions", "best"),
    "conv3_pong_conv12": ("conv3_breakout", "conv1,conv2", "best"),
    "conv3_pong_all": ("conv3_breakout", "convolutions", "best"),
    "conv3_breakout_conv12": ("conv3_pong", "conv1,conv2", "best"),
    "conv3_breakout_all": ("conv3_pong", "convolutions", "best"),
    "impala_pong_conv1": ("impala_breakout", "conv1", "best"),
    "impala_pong_conv12": ("impala_breakout", "conv1,conv2", "best"),
    "impala_pong_conv12_early": ("impala_breakout", "conv1,conv2", "1000000"),
    "impala_pong_conv12_middle": ("impala_breakout", "conv1,conv2", "10000000"),
    "impala_breakout_conv12": ("impala_pong", "conv1,conv2", "best"),
}


def get_expected_kernels(family, actions):
    conv3 = {"conv1": (8, 8, 4, 16), "conv2": (4, 4, 16, 32), "conv3": (11, 11, 32, 256)}
    dueling = {"value": (512, 1), "advantage": (512, actions)}
    return {
        "conv4": dueling
        | {
            "conv1": (8, 8, 4, 32),
            "conv2": (4, 4, 32, 64),
            "conv3": (3, 3, 64, 64),
            "conv4": (7, 7, 64, 1024),
        },
        "conv3": conv3 | dueling | {"value_hidden": (256, 512), "advantage_hidden": (256, 512)},
        "impala": conv3 | {"policy": (256, actions), "value": (256, 1)},
    }[family]


def load_paper_config(name):
    return Config(**read_flagfile(PAPER / f"{name}.flags"))


def test_tables_cover_every_paper_flagfile():
    assert {path.stem for path in PAPER.glob("*.flags")} == SCRATCH.keys() | ARMS.keys()


@pytest.mark.parametrize("name", SCRATCH)
def test_he_yang_shen_settings_and_layers(name):
    shared, game, learning_rate, total_steps = SCRATCH[name]
    expected = shared | {"game": game, "learning_rate": learning_rate, "total_steps": total_steps}
    given = read_flagfile(PAPER / f"{name}.flags")
    assert {flag: given[flag] for flag in expected} == expected

    # No option that affects learning is left to a default, except those that are off by default.
    groups = (
        GameOptions,
        PreprocessingOptions,
        NetworkOptions,
        LearningOptions,
        DqnOptions,
        ImpalaOptions,
    )
    read = {
        name
        for group in groups
        for name, option in get_options(group).items()
        if shared["trainer"] in option.trainers
    }
    config = Config(**given)
    assert {
        name: getattr(config, name) for name in read & CLASSIC_DEFAULTS.keys()
    }.items() <= CLASSIC_DEFAULTS.items()
    assert read - expected.keys() - CLASSIC_DEFAULTS.keys() <= INACTIVE_OPTIONS

    family = name.split("_")[0]
    layers = build_network(Config(**given)).get_parameter_shapes()
    actual = {layer: arrays["kernel"].shape for layer, arrays in layers.items()}
    assert actual == get_expected_kernels(family, {"Pong": 6, "Breakout": 4}[game])
    biased = ["bias" in arrays for layer, arrays in layers.items() if layer.startswith("conv")]
    assert set(biased) == {family != "conv4"}


@pytest.mark.parametrize("name", ARMS)
def test_arms_differ_only_in_transfer_flags(name):
    donor, layers, checkpoint = ARMS[name]
    assert load_paper_config(name) == dataclasses.replace(
        load_paper_config("_".join(name.split("_")[:2])),
        transfer_from=load_paper_config(donor).get_default_workdir(donor),
        transfer_layers=layers,
        checkpoint=checkpoint,
    )


YANG_WU_DQN = PROTOCOL | {
    "num_envs": 16,
    "life_signal": False,
    "one_game": True,
    "clip_rewards": True,
    "network": "nature",
    "double_q": False,
    "dueling": False,
    "n_step": 1,
    "prioritized": False,
    "loss": "squared",
    "learning_rate": 6.25e-5,
    "adam_epsilon": 1.5e-4,
    "max_grad_norm": 0,
    "batch_size": 32,
    "learning_starts": 50_000,
    "update_every": 4,
    "target_every": 10_000,
    "replay_capacity": 1_000_000,
    "epsilon": ((0, 1), (1_000_000, 0.1)),
    "eval_every": 250_000,
    "eval_steps": 125_000,
    "eval_epsilon": 0.05,
}
BACKGROUND_REMOVED = {"background": "remove", "crop": (6, 77)}
TENNIS_ACTIONS = (1, 10, 11, 12, 13)
# Actions, steps, and what differs from the table above.
YANG_WU = {
    "pong": ((0, 3, 4), 10_000_000, {}),
    "tennis": (TENNIS_ACTIONS, 25_000_000, {}),
    "tennis_9": ((1, *range(10, 18)), 25_000_000, {}),
    "tennis_no_background": (TENNIS_ACTIONS, 15_000_000, BACKGROUND_REMOVED),
    "tennis_transfer": (
        TENNIS_ACTIONS,
        15_000_000,
        BACKGROUND_REMOVED | {"transfer_layers": ("all",)},
    ),
    "pretrain": (
        TENNIS_ACTIONS,
        1_000_000,
        BACKGROUND_REMOVED | {"epsilon": 0.05, "distil": False, "source_rotation": 90},
    ),
}


@pytest.mark.parametrize("name", YANG_WU)
def test_yang_wu_settings_and_layers(name):
    actions, total_steps, changes = YANG_WU[name]
    given = read_flagfile(EXPERIMENTS / f"yang_wu/{name}.flags")
    expected = YANG_WU_DQN | changes | {"total_steps": total_steps}
    del expected["action_set"]
    assert {flag: given[flag] for flag in expected} == expected
    assert Config(**given).action_ids == actions
    layers = build_network(Config(**given)).get_parameter_shapes()
    assert {layer: arrays["kernel"].shape for layer, arrays in layers.items()} == {
        "conv1": (8, 8, 4, 32),
        "conv2": (4, 4, 32, 64),
        "conv3": (3, 3, 64, 64),
        "hidden": (3136, 512),
        "q": (512, len(actions)),
    }


def test_yang_wu_translator_settings_and_layers():
    given = read_flagfile(EXPERIMENTS / "yang_wu/unit.flags")
    weights = {
        "gan": 1,
        "reconstruction": 10,
        "cycle": 10,
        "code": 0.01,
        "object": 0,
        "geometry": 0,
    }
    expected = {f"{name}_weight": weight for name, weight in weights.items()} | {
        "total_steps": 450_000,
        "batch_size": 1,
        "unit_frames": 3000,
        "unit_shared": 0,
        "weight_decay": 1e-4,
        "max_grad_norm": 0,
    }
    assert {flag: given[flag] for flag in expected} == expected
    assert get_options(UnitOptions).keys() <= given.keys()
    rates = np.interp([1, 150_000, 250_000, 450_000], *get_breakpoints(given["learning_rate"]))
    np.testing.assert_allclose(rates, [1e-4, 5e-5, 2.5e-5, 6.25e-6])

    def count_kernel_shapes(tree):
        return Counter(leaf.shape for leaf in jax.tree.leaves(tree) if leaf.ndim == 4)

    unit = build_unit(Config(**given))
    layers, blocks = unit.get_parameter_shapes(), {(3, 3, 256, 256): 8}
    assert sorted(layers) == [
        "decoder_source",
        "decoder_target",
        "encoder_source",
        "encoder_target",
    ]
    down = [(7, 7, 1, 64), (4, 4, 64, 128), (4, 4, 128, 256)]
    up = [(5, 5, 256, 128), (5, 5, 128, 64), (7, 7, 64, 1)]
    assert count_kernel_shapes(layers["encoder_source"]) == blocks | dict.fromkeys(down, 1)
    assert count_kernel_shapes(layers["decoder_target"]) == blocks | dict.fromkeys(up, 1)
    discriminators = jax.eval_shape(unit.init_discriminators, jax.random.key(0))
    discriminator_kernels = [(4, 4, 1, 64), (4, 4, 64, 128), (4, 4, 128, 256), (4, 4, 256, 512)]
    assert count_kernel_shapes(discriminators["target"]) == dict.fromkeys(discriminator_kernels, 3)
