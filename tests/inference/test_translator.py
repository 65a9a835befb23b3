import json
import shutil

import numpy as np
import pytest
from PIL import Image

import jaxdqn
from jaxdqn import UserError
from jaxdqn.algorithms.unit import dataset
from jaxdqn.config.recipes import resolve_model_path
from jaxdqn.main import main
from jaxdqn.storage.metrics import load_metrics
from tests import toy

FRAMES = np.random.default_rng(0).integers(256, size=(18, 84, 84), dtype=np.uint8)


def test_training_lowers_loss_and_writes_metrics_and_samples(translator_run):
    first, *_, last = load_metrics(translator_run)
    assert last["loss/discriminator"] < first["loss/discriminator"] and last["loss"] < first["loss"]
    assert {"eval/top_column_r", "eval/ball_kept", "eval/likeness", "eval/score"} <= last.keys()
    with Image.open(translator_run / "samples/16.png") as image_grid:
        assert image_grid.size == (8 * 172, 4 * 172)
    assert main(["report", f"--workdir={translator_run}", f"--output={translator_run.parent}"]) == 0


def test_export_translates_like_its_run_in_both_directions(translator_run, tmp_path):
    assert main(["export", f"--workdir={translator_run}", f"--output={tmp_path / 'export'}"]) == 0
    original, copy = map(jaxdqn.load_translator, (translator_run, tmp_path / "export"))
    forward, backward = copy.translate(FRAMES), copy.reversed().translate(FRAMES)
    assert forward.shape == FRAMES.shape and forward.dtype == np.uint8
    assert np.array_equal(forward, original.translate(FRAMES)) and not np.array_equal(
        forward, backward
    )
    assert copy.translate(FRAMES[:0]).shape == (0, 84, 84)


def test_wrong_dtype_and_wrong_model_are_refused(translator_run, finished_run):
    with pytest.raises(UserError, match=r"uint8 \[N, 84, 84\]"):
        jaxdqn.load_translator(translator_run).translate(FRAMES / 255)
    with pytest.raises(UserError, match="holds an agent"):
        jaxdqn.load_translator(finished_run)
    with pytest.raises(UserError, match=r"--target_agent: .* plays Pong.* Tennis"):
        dataset.load_policy(toy.make_config(target_agent=finished_run), 1, "Tennis")


def test_evaluate_compares_translation_with_identity(translator_run, capsys, monkeypatch):
    monkeypatch.setattr("jaxdqn.cli.evaluate.DATASET_SHAPE", (2, 32, 3))
    assert main(["evaluate", f"--workdir={translator_run}"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["step"] == 16
    assert result["untranslated"]["ball_kept"] == 1 > result["translated"]["likeness"]
    assert result["real_likeness"] > result["untranslated"]["likeness"] + 0.2


def test_pretrained_translator_draws_players_and_keeps_ball(capsys, monkeypatch):
    monkeypatch.setattr("jaxdqn.cli.evaluate.DATASET_SHAPE", (8, 64, 4))
    assert main(["evaluate", "--workdir=pretrained:pong_to_tennis"]) == 0
    result = json.loads(capsys.readouterr().out)
    translated = result["translated"]
    assert min(translated["top_column_r"], translated["ball_kept"]) >= 0.9
    assert min(translated["ball_column_r"], translated["ball_row_r"]) >= 0.8
    assert (
        result["untranslated"]["likeness"] + 0.15 < translated["likeness"] < result["real_likeness"]
    )


def test_export_with_reverse_keeps_direction(translator_run, tmp_path):
    backward, forward = tmp_path / "backward", tmp_path / "forward"
    assert main(["export", f"--workdir={translator_run}", "--reverse", f"--output={backward}"]) == 0
    exported = jaxdqn.load_translator(backward)
    assert (exported.source.game, exported.target.game) == ("Tennis", "Pong")
    expected = jaxdqn.load_translator(translator_run).reversed().translate(FRAMES)
    assert np.array_equal(exported.translate(FRAMES), expected)
    assert main(["export", f"--workdir={backward}", "--reverse", f"--output={forward}"]) == 0
    assert jaxdqn.load_translator(forward).source.game == "Pong"


def test_reverse_stored_by_training_is_not_a_direction(translator_run, tmp_path):
    run = shutil.copytree(translator_run, tmp_path / "run")
    old_export = shutil.copytree(resolve_model_path("pretrained:pong_to_tennis"), tmp_path / "old")
    for path in tmp_path.rglob("jaxdqn.json"):
        manifest = json.loads(path.read_text())
        manifest["settings"]["reverse"] = "true"
        path.write_text(json.dumps(manifest))
    assert [jaxdqn.load_translator(path).source.game for path in (run, old_export)] == ["Pong"] * 2
