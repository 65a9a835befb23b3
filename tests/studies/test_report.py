import csv
import json
import shutil

import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.main import main
from jaxdqn.storage.study_schema import RunId, StudyRecord
from jaxdqn.studies.collection import collect_runs
from jaxdqn.studies.figures import curves as curve_figures
from jaxdqn.studies.figures import matrix
from jaxdqn.studies.summary import analyze_runs
from tests import toy
from tests.studies.synthetic import make_curve, write_run, write_study

DONOR = {"donor": "<b>", "game": "Breakout", "step": 600, "layers": ["conv1"]}
FIXTURES = toy.ROOT / "tests/fixtures/format1"


@pytest.fixture
def study(tmp_path):
    """Two arms of three finished seeds, and a fourth seed that has just started in one arm."""
    curves = {RunId("scratch", seed): make_curve([0, seed, 6]) for seed in range(3)}
    curves |= {RunId("_copy", s): make_curve([30 + s] * 3, origin=DONOR) for s in range(3)}
    curves[RunId("scratch", 3)] = make_curve([99], total_steps=300)
    record = StudyRecord("<script>$x^$</script>", ["scratch", "_copy"], [0, 1, 2, 3])
    write_study(tmp_path / "study", record, curves)
    return tmp_path / "study"


@pytest.fixture
def matrix_study(tmp_path):
    games, offsets = ["Pong", "Breakout"], {"scratch": 0, "from_Pong": 20, "from_Breakout": 0.1}
    rows = {f"from_{game}": ["transfer", game] for game in games}
    curves = {
        RunId(arm, seed, game): make_curve([0, offset + seed], game=game)
        for arm, offset in offsets.items()
        for game in games
        for seed in range(5)
    }
    record = StudyRecord("", list(offsets), list(range(5)), games=games, matrix_rows=rows)
    write_study(tmp_path, record, curves)
    return tmp_path


def report(workdir, *flags):
    return main(["report", f"--workdir={workdir}", *flags])


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_unfinished_study_report_escapes_names(study, capsys):
    assert report(study) == 0
    output = capsys.readouterr().out
    assert "better" in output and "3 and 3 seeds" in output
    page = (study / "report.html").read_text()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert "scratch-seed3: unfinished" in page and "_copy-seed3: not started" in page
    assert len(read_csv(study / "curves.csv")) == 19
    assert (study / "curves.pdf").read_bytes().startswith(b"%PDF")


def test_figure_has_the_finished_seeds_mean_and_the_difference_interval(study):
    analysis = analyze_runs(collect_runs(study))
    scores, _, differences = curve_figures.draw_single_game(analysis, show_wall_time=False).axes
    assert list(scores.lines[4].get_ydata()) == [0, 1, 6]
    low, _, high = differences.lines[-1].get_xdata()
    area = analysis.summary["games"]["Pong"]["arms"]["_copy"]["measures"]["area"]
    assert (low, high) == area["difference_interval"]
    assert len(curve_figures.draw_single_game(analysis, show_wall_time=True).axes) == 5


def test_figure_of_one_score_has_its_interval_and_no_empty_length_panel(tmp_path):
    metric = "train/reward_per_step"
    curves = {RunId("scratch", seed): make_curve([seed], metric=metric) for seed in range(3)}
    for curve in curves.values():
        del curve.rows[0]["train/length"]
    write_study(tmp_path, StudyRecord("", ["scratch"], [0, 1, 2], score_metric=metric), curves)
    analysis = analyze_runs(collect_runs(tmp_path))
    (scores,) = curve_figures.draw_single_game(analysis, show_wall_time=False).axes
    (segment,) = scores.collections[0].get_segments()
    np.testing.assert_allclose(segment, [[100, 1 - 2.484], [100, 1 + 2.484]], atol=1e-3)


@pytest.mark.parametrize(("incomplete_arm", "complete_arm"), [("a", "b"), ("b", "a")])
def test_arm_has_no_episode_length_if_a_seed_ended_no_episode(
    tmp_path, incomplete_arm, complete_arm
):
    metric = "train/reward_per_step"
    curves = {RunId(arm, s): make_curve([s], metric=metric) for arm in "ab" for s in range(3)}
    del curves[RunId(incomplete_arm, 2)].rows[0]["train/length"]
    write_study(tmp_path, StudyRecord("", ["a", "b"], [0, 1, 2], score_metric=metric), curves)
    assert report(tmp_path) == 0
    arms = json.loads((tmp_path / "summary.json").read_text())["arms"]
    assert arms[incomplete_arm]["measures"]["game length"]["values"] == []
    assert arms[complete_arm]["measures"]["game length"]["mean"] == 101
    assert arms["b"]["measures"]["game length"]["difference"] is None
    analysis = analyze_runs(collect_runs(tmp_path))
    (lengths,) = curve_figures.draw_game_grid(analysis, "train/length").axes
    (interval,) = lengths.collections
    assert interval.get_segments()[0][:, 1].mean() == pytest.approx(101)


def test_matrix_hatches_exactly_the_undecided_cells(matrix_study):
    axes = matrix.draw_matrix(analyze_runs(collect_runs(matrix_study))).axes[0]
    assert axes.get_title() == "Difference in area from scratch\nEvaluation return"
    expected = np.array([[10], [0.05]]) / [14.6 + 20.7, 30.5 - 1.7]
    np.testing.assert_allclose(axes.images[0].get_array(), expected)
    assert [patch.get_xy() for patch in axes.patches] == [(-0.5, 0.5), (0.5, 0.5)]


def test_matrix_of_four_seeds_makes_no_claim(matrix_study):
    for path in matrix_study.glob("curves/*-seed4.json"):
        path.unlink()
    arms = analyze_runs(collect_runs(matrix_study)).summary["games"]["Pong"]["arms"]
    assert arms["from_Pong"]["measures"]["area"]["verdict"] == "possibly better"


def test_report_of_several_games(matrix_study, skip_rendering):
    assert report(matrix_study, "--wall_time") == 0
    figures = {path.stem for path in matrix_study.glob("*.pdf")}
    assert figures == {"matrix", "aggregate", "curves", "lengths", "wall_time"}
    scores = read_csv(matrix_study / "scores.csv")
    assert list(scores[0]) == ["arm", "game", "seed", "score", "normalized_score"]
    assert (len(scores), float(scores[0]["normalized_score"])) == (30, pytest.approx(20.7 / 35.3))
    assert {row["game"] for row in read_csv(matrix_study / "curves.csv")} == {"Pong", "Breakout"}
    assert report(matrix_study) == 0
    assert not (matrix_study / "wall_time.pdf").exists()


@pytest.mark.parametrize("name", ["summary.json", "curves.png", "report.html", "scores.csv"])
def test_report_overwrites_no_unrelated_file(study, tmp_path, capsys, name):
    (output := tmp_path / "output").mkdir()
    (output / name).write_text('{"format": 1}')
    assert report(study, f"--output={output}") == 2
    assert name in capsys.readouterr().err
    assert toy.read_files(output) == {output / name: b'{"format": 1}'}


def test_format1_report_is_replaced_but_not_a_file_beside_it(study, skip_rendering):
    shutil.copy(FIXTURES / "study/summary.json", study)
    (study / "curves.csv").touch()
    (study / "scores.csv").write_text("mine")
    assert report(study) == 2
    (study / "scores.csv").unlink()
    assert report(study) == 0


def test_seeds_with_different_evaluation_settings_are_not_pooled(tmp_path, skip_rendering):
    curves = {RunId("a", s): make_curve([s], eval_epsilon=0.5 * (s > 1)) for s in range(4)}
    write_study(tmp_path, StudyRecord("", ["a"], [0, 1, 2, 3]), curves)
    assert report(tmp_path) == 0
    assert [arm["seeds"] for arm in read_summary(tmp_path)["arms"].values()] == [[0, 1], [2, 3]]


def test_directory_of_ordinary_runs_is_grouped_by_settings(tmp_path, capsys, skip_rendering):
    def write(name, score, **settings):
        rows = [{"step": 8, "wall_s": 1, "train/return_100": score}]
        write_run(tmp_path / name, Config(total_steps=8, num_envs=2, **settings), rows)

    for seed in range(3):
        write(f"=low-pong-seed{seed}", seed, seed=seed)
        write(f"nested/high_{seed}", 50 + seed, seed=seed, n_step=5)
    write("nested/copy/high_0", 50, n_step=5)
    write("translator", 0, trainer="unit")
    assert report(tmp_path, "--baseline=high") == 0
    assert "=low against high: worse" in capsys.readouterr().out
    assert [row["arm"] for row in read_csv(tmp_path / "scores.csv")] == ["'=low"] * 3 + ["high"] * 3

    write("nested/high_9", 0, seed=9, n_step=1, target_every=7)
    assert report(tmp_path) == 0
    assert read_summary(tmp_path)["arms"].keys() == {"=low", "high n_step=1", "high n_step=5"}


@pytest.mark.parametrize("games", [[], ["Pong", "Qbert"]])
def test_report_of_a_study_without_results(tmp_path, skip_rendering, games):
    rows = {"b": ["transfer", "Pong"]} if games else {}
    write_study(tmp_path, StudyRecord("", ["a", "b"], [0], games=games, matrix_rows=rows), {})
    assert report(tmp_path) == 0
    assert set(read_summary(tmp_path)["runs"].values()) == {"not started"}


def test_report_of_one_run(tmp_path, skip_rendering):
    assert report(FIXTURES / "dqn", f"--output={tmp_path}") == 0
    summary = read_summary(tmp_path)
    assert (summary["question"], summary["budget"]) == ("Pong by DQN", 80)


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [("--baseline=x", "scratch, _copy"), ("--score=train/return_100", "no run")],
)
def test_invalid_report_flag_is_refused(study, capsys, flag, expected_message):
    assert report(study, flag) == 2
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 99}'])
def test_invalid_curve_file_is_named(study, capsys, text):
    (study / "curves/scratch-seed1.json").write_text(text)
    assert report(study) == 2
    assert "scratch-seed1.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path",
    sorted(toy.ROOT.glob("experiments/results/*/summary.json")),
    ids=lambda path: path.parent.name,
)
def test_published_summary_follows_from_its_curves(path, tmp_path, skip_rendering):
    def read_rounded(file):
        summary = json.loads(file.read_text(), parse_float=lambda text: f"{float(text):.6g}")
        # These list every option, so they change with each new one.
        return {key: summary[key] for key in summary.keys() - {"shared", "differences"}}

    assert report(path.parent, f"--output={tmp_path}") == 0
    assert read_rounded(tmp_path / "summary.json") == read_rounded(path)
