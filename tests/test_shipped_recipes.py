"""Every shipped recipe is valid, fits the models that it names, and has a traceable update."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn.algorithms import registry
from jaxdqn.algorithms.dqn.learner import Programs
from jaxdqn.algorithms.dqn.update import UpdateInputs
from jaxdqn.config.config import AGENT_FLAGS
from jaxdqn.config.recipes import list_recipes
from jaxdqn.inference.agent import Agent
from jaxdqn.inference.translator import Translator
from jaxdqn.main import main
from jaxdqn.runtime import devices
from jaxdqn.transfer import initialization
from tests import toy

CONFIGS = {
    recipe.name: registry.resolve_config(
        jaxdqn.load_config(recipe=recipe.name, num_devices=1), "cpu", 2
    )
    for recipe in list_recipes()
}
BY_WORKDIR = {config.workdir: config for config in CONFIGS.values()}


def load_untrained_model(path, *_, **__):
    """Stands in for the run that another recipe writes to `path`."""
    if path not in BY_WORKDIR:
        return (jaxdqn.load_translator if "_to_" in path else jaxdqn.load_agent)(path)
    config = BY_WORKDIR[path]
    model = Translator if config.trainer == "unit" else Agent
    return model(config, 0, registry.get_parameter_shapes(config), None)


@pytest.mark.parametrize("name", CONFIGS)
def test_recipe_is_valid_and_fits_its_inputs(name, monkeypatch):
    for target in (
        "dqn.teacher.load_agent",
        "dqn.teacher.load_translator",
        "unit.dataset.load_agent",
    ):
        monkeypatch.setattr(f"jaxdqn.algorithms.{target}", load_untrained_model)
    config = CONFIGS[name]
    inputs = {getattr(config, flag) for flag in AGENT_FLAGS} - {""}
    assert all(path in BY_WORKDIR or path.startswith("pretrained:") for path in inputs)
    registry.validate_config(config)
    if config.transfer_from:
        donor = load_untrained_model(config.transfer_from)
        shapes = registry.get_parameter_shapes(config)
        assert initialization.select_layers_to_copy(config, shapes, donor.config, donor.params)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "dqn",
            "c51",
            "qr_dqn",
            "iqn",
            "rainbow",
            "munchausen",
            "btr",
            "der",
            "drq",
            "pqn",
            "fast",
        ),
        *("he_yang_shen/conv3_pong", "he_yang_shen/conv4_pong"),
    ],
)
def test_update_traces_at_published_size(name):
    config = CONFIGS[name]
    trainer = registry.ALGORITHMS[config.trainer].trainer(config, devices.make_mesh(config))
    spec = trainer.make_update_spec()
    programs = Programs(trainer.mesh, spec, trainer.make_buffer_spec(config), trainer.make_actor())
    state, replay = jax.eval_shape(programs.make_state, trainer.network.get_parameter_shapes())
    inputs = UpdateInputs(np.zeros((84, 84), np.uint8), np.zeros(2, np.uint32), np.int32(0))
    result = jax.eval_shape(programs.apply_update, state, replay, inputs)
    assert jax.tree.map(np.shape, result) == jax.tree.map(np.shape, state)


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "categorical", "noisy": True, "optimizer": "rmsprop", "layer_norm": True},
        {"head": "quantile", "munchausen": True, "gradient_steps": 2},
        {"head": "implicit_quantile", "augmentation": True},
        {"trainer": "pqn"},
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_agent_resumes_exports_and_is_donor(settings, tmp_path):
    sizes = {"num_quantiles": 4, "num_tau_samples": 4, "num_acting_tau_samples": 4}
    config = toy.make_config(
        **settings, **sizes, **toy.TINY, total_steps=48, workdir=tmp_path / "run"
    )
    early = jaxdqn.load_agent(jaxdqn.train(config), extension=config.extension)
    agent = jaxdqn.load_agent(
        jaxdqn.train(dataclasses.replace(config, total_steps=64)), extension=config.extension
    )
    assert agent.step == 64 and not toy.are_trees_equal(early.params, agent.params)

    assert (
        main(
            [
                "export",
                f"--extension={config.extension}",
                f"--workdir={config.workdir}",
                f"--output={tmp_path / 'export'}",
            ]
        )
        == 0
    )
    recipient = dataclasses.replace(
        config, transfer_from=tmp_path / "export", transfer_layers="all", seed=1
    )
    assert toy.are_trees_equal(
        initialization.initialize_agent(recipient, None).variables["params"], agent.params
    )
