import pytest

from jaxdqn.config.config import make_config
from jaxdqn.studies.spec import make_study, read_study
from tests import toy


@pytest.fixture
def read(tmp_path):
    def read_text(text, **overrides):
        (tmp_path / "a.toml").write_text(f"seeds = 2\n{text}")
        return read_study(tmp_path / "a.toml", {}, overrides)

    return read_text


def test_single_flags_override_any_recipe_and_the_command_line_overrides_all(read):
    study = read(
        """
        games = "atari5"
        flags = { total_steps = 7, n_step = 2, discount = 0.5, batch_size = 4 }
        [arms.a]
        recipe = "pong"
        flags = { n_step = 4, discount = 0.6, batch_size = 6 }
        sweep.discount = [0.7]
        """,
        batch_size=10,
    )
    assert (study.record.arms, len(study.record.games)) == (["a.discount=0.7"], 5)
    config = make_config(settings := study.specs["a.discount=0.7"].settings)
    assert (config.total_steps, config.n_step, config.discount, config.batch_size) == (
        7,
        4,
        0.7,
        10,
    )
    assert config.prioritized and "game" not in settings


def test_sweep_is_a_grid_that_includes_extension_options(read, tmp_path):
    (tmp_path / "mine.py").write_text('OPTIONS = {"alpha": 0.5}')
    study = read(
        f'flags.extension = "{tmp_path}/mine.py"\nsweep = {{ alpha = [1, 2], n_step = [1, 3] }}'
    )
    configs = [make_config(study.specs[arm].settings) for arm in study.record.arms]
    assert [(c.alpha, c.n_step) for c in configs] == [(1, 1), (1, 3), (2, 1), (2, 3)]
    assert study.record.arms[1] == "alpha=1+n_step=3"


def test_shared_transfer_flags_skip_the_runs_without_a_donor(read):
    study = read(
        """
        source_games = ["Pong", "Breakout"]
        flags.transfer_freeze = 5
        sweep.transfer_shuffle = [false, true]
        stages.donor.flags.total_steps = 9
        [arms.scratch]
        [arms.copy]
        needs.transfer_from = "donor"
        """
    )
    assert study.record.games == ["Pong", "Breakout"] and len(study.record.arms) == 5
    assert study.specs["scratch"].settings == {}
    assert study.specs["donor-Breakout"].settings == {"total_steps": 9, "game": "Breakout"}
    last = study.specs[study.record.arms[-1]]
    assert last.settings == {"transfer_freeze": 5, "transfer_shuffle": True}
    assert last.needs == {"transfer_from": "donor-Breakout"}


def test_stage_keeps_the_game_of_its_own_recipe(read):
    study = read('flags.game = "Qbert"\nstages.donor.recipe = "breakout"\n[arms.a]')
    assert [spec.settings["game"] for spec in study.specs.values()] == ["Breakout", "Qbert"]


def test_command_line_donor_has_its_own_games_actions():
    flags = {"source_game": "Breakout", "action_set": "NOOP,UP", "transfer_layers": "conv1"}
    study = make_study({"seeds": 1}, flags | {"eval_every": 0})
    assert study.specs["donor"].settings == {"game": "Breakout", "eval_every": 0}
    assert study.specs["scratch"].settings == {"action_set": "NOOP,UP", "eval_every": 0}
    assert study.record.score_metric == "train/return_100"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pong_to_tennis", {"untranslated": ["teacher"], "translated": ["teacher", "translator"]}),
        ("yang_wu/transfer", {}),
    ],
)
def test_common_sources_are_the_agents_behind_every_donor(name, expected):
    study = read_study(toy.ROOT / f"experiments/studies/{name}.toml", {}, {})
    assert study.record.common_sources == expected
