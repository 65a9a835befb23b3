import dataclasses
import shutil

import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn import UserError
from jaxdqn.algorithms.dqn import pretraining
from jaxdqn.algorithms.dqn.teacher import load_frozen_models
from jaxdqn.envs.preprocessing import resize_frames, scale_width
from jaxdqn.inference.model_io import export_model
from jaxdqn.storage.metrics import load_metrics
from tests import toy
from tests.fake_envs import record_envs


@pytest.fixture
def settings(finished_run, translator_run):
    return toy.PRETRAIN | {"teacher": finished_run, "translator": translator_run}


@pytest.mark.parametrize(("translated", "scale"), [(True, 0.5), (False, 1)])
def test_teacher_sees_real_frames_and_replay_stores_student_frames(
    settings, translated, scale, monkeypatch
):
    config = toy.make_config(
        **settings | ({} if translated else {"translator": ""}),
        source_scale=scale,
        precision="float32",
    )
    recording = record_envs(monkeypatch, "jaxdqn.algorithms.dqn.trainer")
    with toy.make_initialized_trainer(config) as trainer:
        toy.advance_to(trainer, 40)
    real = [timestep.frames[:, -1] for timestep in recording.timesteps]
    stored = jax.tree.map(lambda x: np.asarray(x[:, 19]), trainer.get_state().replay)

    teacher = jaxdqn.load_agent(config.teacher)
    before, after = (teacher.scores(np.stack(x, 1)) for x in (real[-5:-1], real[-4:]))
    np.testing.assert_allclose(stored["extras"]["q_tm1"], before, atol=1e-5)
    np.testing.assert_allclose(stored["extras"]["value_t"], after.max(axis=1), atol=1e-5)
    translator = jaxdqn.load_translator(settings["translator"])
    expected_frame = scale_width(translator.process(real[-1]), scale)
    if translated:
        expected_frame = translator.translate_processed(expected_frame)
    assert (
        expected_frame.any()
        and np.abs(stored["frame"].astype(int) - resize_frames(expected_frame, 42)).max() <= 1
    )


def test_agreement_counts_clear_states_and_mapped_actions():
    teacher = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 0.01], [0.5, 0.5, 0]])
    student = np.array([[1, 9, 0], [0, 9, 1], [0, 9, 1], [1, 9, 0]])
    assert pretraining.compute_agreement(teacher, student, [0, 0, 2]) == {
        "eval/agreement": pytest.approx(2 / 3),
        "eval/clear_states": 3,
        "eval/agreement_everywhere": 0.75,
    }


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"teacher": ""}, "requires --teacher"),
        ({"teacher": "mistyped"}, "--teacher: mistyped does not exist"),
        ({"translator": "mistyped"}, "--translator: mistyped does not exist"),
        ({"source_game": "Breakout"}, "plays Pong; give one for Breakout"),
        ({"action_map": "NOOP:FIRE,RIGHT:LEFTFIRE"}, "give the teacher's NOOP,RIGHT,LEFT"),
        ({"game": "Boxing"}, "give one between Pong and Boxing"),
        ({"crop": "0,84", "source_rotation": 0}, "use --crop=6,77 --source_rotation=90"),
    ],
    ids=str,
)
def test_mismatched_teacher_or_translator_is_refused(settings, changes, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_frozen_models(toy.make_config(**settings | changes))


def test_translator_is_reversed_to_match_teacher(settings, monkeypatch):
    config = toy.make_config(**toy.TENNIS)
    teacher = dataclasses.replace(jaxdqn.load_agent(settings["teacher"]), config=config)
    monkeypatch.setattr("jaxdqn.algorithms.dqn.teacher.load_agent", lambda *_: teacher)
    reverse_settings = {"game": "Pong", "crop": "9,84", "rotation": 90, "source_game": "Tennis"}
    reverse_settings |= {"source_crop": "6,77", "source_rotation": 0}
    reverse_settings["action_map"] = ",".join(
        f"{action}:FIRE" for action in config.action_set.split(",")
    )
    assert (
        load_frozen_models(toy.make_config(**settings | reverse_settings)).translator.source_domain
        == 1
    )


def test_pretraining_then_transfer_and_resume_requires_same_teacher(
    settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(pretraining, "_EVALUATION_STEP_COUNT", 20)
    monkeypatch.setattr(pretraining, "_TARGET_EPISODE_COUNT", 1)
    student = toy.train(tmp_path / "student", **settings, eval_every=160)
    assert 0 < load_metrics(student)[-1]["eval/agreement_everywhere"] <= 1
    assert load_metrics(student)[-1]["eval/target_length"] == toy.TOY["max_episode_steps"]

    moved = shutil.copytree(settings["teacher"], tmp_path / "moved")
    toy.train(student, **settings | {"teacher": moved}, total_steps=164)
    shutil.rmtree(next((moved / "checkpoints").glob("best-160")))
    with pytest.raises(UserError, match=r"--teacher=.* is not the one"):
        toy.train(student, **settings | {"teacher": moved}, total_steps=200)

    transfer = {"transfer_from": student, "transfer_layers": "all", "total_steps": 2}
    tuned = jaxdqn.load_agent(toy.train(tmp_path / "tuned", **toy.TENNIS, **transfer))
    donor, teacher = map(jaxdqn.load_agent, (student, settings["teacher"]))
    assert toy.are_trees_equal(tuned.params, donor.params)
    export_model(tuned, tmp_path / "export")
    assert jaxdqn.load_agent(tmp_path / "export").inherited_steps == donor.step + teacher.step


def test_teacher_with_other_action_ids_is_refused():
    teacher = {
        "teacher": toy.ROOT / "tests/fixtures/format1/skiing",
        "extension": toy.ROOT / "tests/fixtures/tiny_torso.py",
    }
    with pytest.raises(UserError, match="--action_encoding=1"):
        load_frozen_models(toy.make_config(**toy.PRETRAIN | teacher | {"source_game": "Skiing"}))
