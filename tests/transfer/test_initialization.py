import dataclasses
import json
import shutil

import numpy as np
import pytest

import jaxdqn
from jaxdqn import UserError
from jaxdqn.algorithms.registry import get_parameter_shapes
from jaxdqn.inference import model_io
from jaxdqn.transfer.initialization import select_layers_to_copy
from tests import toy

BREAKOUT = {"game": "Breakout", "action_set": "minimal", "seed": 4}


def get_initial_state(**changes):
    return toy.make_initialized_trainer(toy.make_config(**BREAKOUT | changes)).get_state()


@pytest.mark.parametrize("trainer", ["dqn", "impala"])
def test_copied_layers_match_donor_and_others_match_scratch(finished_run, trainer, capsys):
    donor = jaxdqn.load_agent(finished_run, 60).params
    scratch = get_initial_state(trainer=trainer).agent["params"]
    state = get_initial_state(
        trainer=trainer, transfer_from=finished_run, transfer_layers="conv2", checkpoint=60
    )
    assert toy.are_trees_equal(state.agent["params"], scratch | {"conv2": donor["conv2"]})
    assert not toy.are_trees_equal(scratch["conv2"], donor["conv2"])
    if trainer == "dqn":
        assert toy.are_trees_equal(state.learner["target"], state.agent["params"])
    assert f"Copied conv2 from {finished_run} (Pong, dqn, step 60)" in capsys.readouterr().err


def test_shuffle_permutes_copied_layers(finished_run):
    donor = jaxdqn.load_agent(finished_run).params["conv1"]["kernel"]
    params = get_initial_state(transfer_from=finished_run, transfer_shuffle=True).agent["params"]
    kernel = params["conv1"]["kernel"]
    assert np.array_equal(np.sort(kernel, axis=None), np.sort(donor, axis=None))
    assert np.mean(kernel == donor) < 0.01
    assert toy.are_trees_equal(params["hidden"], get_initial_state().agent["params"]["hidden"])


@pytest.mark.parametrize(("trainer", "freeze"), [("dqn", 160), ("impala", "forever")])
def test_frozen_layers_are_constant_and_resume_does_not_read_donor(
    finished_run, tmp_path, trainer, freeze
):
    donor = jaxdqn.load_agent(finished_run)
    model_io.export_model(donor, tmp_path / "donor")
    settings = BREAKOUT | {
        "trainer": trainer,
        "transfer_from": tmp_path / "donor",
        "transfer_layers": "conv1",
        "transfer_freeze": freeze,
    }
    run = toy.train(tmp_path / "run", **settings, total_steps=80)
    shutil.rmtree(tmp_path / "donor")
    early = jaxdqn.load_agent(run).params
    frozen = jaxdqn.load_agent(toy.train(run, **settings, total_steps=160)).params
    assert toy.are_trees_equal(frozen["conv1"], donor.params["conv1"])
    assert not toy.are_trees_equal(frozen["conv2"], early["conv2"])
    later = jaxdqn.load_agent(toy.train(run, **settings, total_steps=200)).params
    assert toy.are_trees_equal(later["conv1"], donor.params["conv1"]) == (freeze == "forever")
    origin = json.loads((run / "run.json").read_text())["origin"]
    assert (origin["layers"], origin["game"], origin["step"]) == (["conv1"], "Pong", donor.step)


def test_different_preprocessing_requires_flag(finished_run, capsys):
    with pytest.raises(UserError, match=r"use --pixel_scale=64\.0, or --transfer_any_frames"):
        get_initial_state(transfer_from=finished_run, pixel_scale=255)
    get_initial_state(transfer_from=finished_run, pixel_scale=255, transfer_any_frames=True)
    assert "which had --pixel_scale=64.0" in capsys.readouterr().err


def test_background_is_measured_for_target_game():
    path = toy.ROOT / "experiments/pretrained/pong"
    donor = jaxdqn.load_agent(path)
    frames = {"background": "subtract", "pixel_scale": 16, "crop": donor.config.crop}
    agent = get_initial_state(transfer_from=path, **frames).agent
    assert toy.are_trees_equal(agent["params"]["conv1"], donor.params["conv1"])
    assert not np.array_equal(agent["background"], donor.background)


def test_missing_donor_leaves_workdir_usable(finished_run, tmp_path):
    with pytest.raises(UserError, match=r"--transfer_from: .*nowhere does not exist"):
        toy.train(tmp_path, transfer_from=tmp_path / "nowhere")
    assert (
        jaxdqn.load_agent(toy.train(tmp_path, transfer_from=finished_run, total_steps=2)).step == 2
    )


def test_transfer_flags_without_donor_are_refused():
    with pytest.raises(UserError, match="--transfer_layers=conv1 requires --transfer_from"):
        get_initial_state(transfer_layers="conv1")


def test_unset_torso_and_frame_flags_come_from_donor(finished_run, tmp_path):
    donor = shutil.copytree(finished_run, tmp_path / "donor")
    settings = {
        name: x
        for name, x in toy.TOY.items()
        if name not in ("network", "frame_size", "background")
    }
    config = jaxdqn.Config(
        **settings | {"total_steps": 2}, transfer_from=donor, workdir=tmp_path / "run"
    )
    with pytest.raises(UserError, match="compatible layers: none"):
        jaxdqn.train(dataclasses.replace(config, network="nature", frame_size=84))
    jaxdqn.train(config)
    shutil.rmtree(donor)
    actual = jaxdqn.load_agent(jaxdqn.train(dataclasses.replace(config, total_steps=4))).config
    assert (actual.network, actual.frame_size, actual.background) == ("small", 42, "keep")


@pytest.mark.parametrize("changes", [{"v_max": 100}, {"head": "quantile", "num_quantiles": 51}])
def test_all_leaves_out_head_whose_outputs_mean_something_else(changes):
    donor = toy.make_config(head="categorical")
    config = dataclasses.replace(donor, transfer_layers="all", **changes)
    shapes = get_parameter_shapes(donor)
    assert select_layers_to_copy(config, shapes, donor, shapes) == ["conv1", "conv2", "hidden"]


def test_shrink_and_perturb_mixes_copied_layers_with_initial_weights(finished_run):
    donor, scratch = jaxdqn.load_agent(finished_run).params, get_initial_state().agent["params"]
    settings = {"transfer_layers": "conv1", "transfer_shrink": 0.5, "transfer_perturb": 0.25}
    params = get_initial_state(transfer_from=finished_run, **settings).agent["params"]
    expected = 0.5 * donor["conv1"]["kernel"] + 0.25 * scratch["conv1"]["kernel"]
    np.testing.assert_allclose(params["conv1"]["kernel"], expected, atol=1e-7)
    assert toy.are_trees_equal(params["conv2"], scratch["conv2"])
