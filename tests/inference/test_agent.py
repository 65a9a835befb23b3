import json
import shutil

import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn import UserError
from jaxdqn.inference import model_io
from tests import toy

STACKS = np.random.default_rng(0).integers(256, size=(5, 4, 84, 84), dtype=np.uint8)


@pytest.fixture
def exported(finished_run, tmp_path):
    model_io.export_model(jaxdqn.load_agent(finished_run), tmp_path / "export")
    return tmp_path / "export"


def edit_manifest(directory, **changes):
    manifest = json.loads((directory / "jaxdqn.json").read_text())
    manifest["settings"] |= changes.pop("settings", {})
    (directory / "jaxdqn.json").write_text(json.dumps(manifest | changes))


def test_export_has_same_scores_and_no_path(finished_run, exported):
    original, copy = jaxdqn.load_agent(finished_run), jaxdqn.load_agent(exported)
    assert np.array_equal(original.scores(STACKS), copy.scores(STACKS))
    assert original.scores(STACKS).std() > 0
    assert copy.params["conv1"]["kernel"].dtype == np.float32
    assert not any(
        bytes(finished_run.parent.parent) in data for data in toy.read_files(exported).values()
    )


def test_export_refuses_existing_directory(finished_run, exported):
    with pytest.raises(UserError, match="already exists"):
        model_io.export_model(jaxdqn.load_agent(finished_run), exported)


def test_checkpoint_is_selected_by_latest_or_step(finished_run):
    latest, early = (jaxdqn.load_agent(finished_run, which) for which in ("latest", 60))
    assert (latest.step, early.step) == (160, 60)
    assert not toy.are_trees_equal(latest.params, early.params)


def test_loading_writes_nothing_and_works_after_move(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run, "moved [1]")
    before = toy.read_files(tmp_path)
    assert toy.are_trees_equal(
        jaxdqn.load_agent("moved [1]").params, jaxdqn.load_agent(finished_run).params
    )
    with pytest.raises(UserError, match="does not exist"):
        jaxdqn.load_agent("mistyped")
    assert toy.read_files(tmp_path) == before and not (tmp_path / "mistyped").exists()


def test_stored_extension_is_never_executed(exported, tmp_path):
    (tmp_path / "theirs.py").write_text("raise SystemExit('their code ran')")
    edit_manifest(exported, settings={"extension": str(tmp_path / "theirs.py"), "network": "own"})
    with pytest.raises(UserError, match="--extension"):
        jaxdqn.load_agent(exported)


def test_newer_format_is_refused(exported):
    edit_manifest(exported, format=2)
    with pytest.raises(UserError, match=r"has format 2 .* upgrade jaxdqn"):
        jaxdqn.load_agent(exported)


@pytest.mark.parametrize("stacks", [STACKS[0], STACKS / 255, STACKS.transpose(0, 2, 3, 1)])
def test_invalid_observations_are_refused(finished_run, stacks):
    with pytest.raises(UserError, match=r"uint8 \[N, 4, 84, 84\]"):
        jaxdqn.load_agent(finished_run).act(stacks)


def test_apply_works_under_jit_grad_and_vmap(finished_run):
    agent = jaxdqn.load_agent(finished_run)
    gradient = jax.grad(lambda params, stack: agent.apply(params, stack[None])[0, 0])
    gradients = jax.jit(jax.vmap(gradient, (None, 0)))(agent.params, STACKS)
    _, activations = agent.apply(agent.params, STACKS, return_activations=True)
    assert activations.keys() == agent.params.keys()
    # Each Q-value is linear in the value stream's kernel.
    np.testing.assert_allclose(
        gradients["value"]["kernel"][..., 0], np.maximum(activations["hidden"], 0), atol=1e-5
    )


def make_state_dict():
    """Seeded weights for Conv2d(4, 32, 8, 4), ..., Flatten, Linear(3136, 512), Linear(512, 6)."""
    shapes = {
        "conv1": (32, 4, 8, 8),
        "conv2": (64, 32, 4, 4),
        "conv3": (64, 64, 3, 3),
        "hidden": (512, 3136),
        "q": (6, 512),
    }
    rng, state_dict = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        state_dict[f"{name}.weight"] = np.float32(
            rng.normal(size=shape) * (2 / np.prod(shape[1:])) ** 0.5
        )
        state_dict[f"{name}.bias"] = np.float32(rng.normal(size=shape[0]) / 10)
    return state_dict


CLASSIC = {"network": "nature", "dueling": False, "background": "keep", "pixel_scale": 255}


def test_imported_state_dict_gives_pytorch_q_values(tmp_path):
    """The fixture is PyTorch's output for `make_state_dict()` and `STACKS / 255`."""
    jaxdqn.save_agent(tmp_path / "agent", jaxdqn.Config(**CLASSIC), make_state_dict())
    expected = json.loads((toy.ROOT / "tests/fixtures/pytorch_q_values.json").read_text())
    np.testing.assert_allclose(
        jaxdqn.load_agent(tmp_path / "agent").scores(STACKS), expected, atol=1e-4
    )


def test_saved_flax_tree_is_unchanged(finished_run, tmp_path):
    agent = jaxdqn.load_agent(finished_run)
    jaxdqn.save_agent(tmp_path / "agent", agent.config, {"params": agent.params})
    assert toy.are_trees_equal(jaxdqn.load_agent(tmp_path / "agent").params, agent.params)


def test_weights_for_other_network_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"q\.bias is \(6,\) in the weights and \(4,\)"):
        jaxdqn.save_agent(
            tmp_path / "agent", jaxdqn.Config(**CLASSIC, game="Breakout"), make_state_dict()
        )
    assert not (tmp_path / "agent").exists()
