"""Turns a study into runs, and validates every run before any starts."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdqn.algorithms import registry
from jaxdqn.config.config import AGENT_FLAGS, OPTIONS, Config, make_config
from jaxdqn.config.options.study import EVALUATION_METRIC, REWARD_RATE_METRIC
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.runtime.console import log_message
from jaxdqn.storage.study_schema import Curve, RunId, StudyRecord
from jaxdqn.studies import compatibility, resources, results
from jaxdqn.studies.collection import AUTOMATIC_GAME_OPTIONS
from jaxdqn.studies.expansion import is_local_path
from jaxdqn.studies.resources import Machine
from jaxdqn.studies.spec import Study
from jaxdqn.transfer import initialization

# The automatic options of a game are chosen for each game, and the others once for the study.
_MACHINE_OPTIONS = [n for n in OPTIONS if OPTIONS[n].automatic and n not in AUTOMATIC_GAME_OPTIONS]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One training run.

    Attributes:
        id: The run's name in the study directory.
        config: Its resolved settings. The paths are relative to the study directory.
        dependencies: The runs of the stages that it needs.
        state_bytes: The device memory of its parameters, optimiser state and experience.
        disk_bytes: An upper bound. Frames usually compress many times over.
        completed_steps: The steps that its directory has.
        is_done: Whether the study has its whole curve, from any machine.
        original: A dependency with the same settings and seed, whose directory replaces training.
    """

    id: RunId
    config: Config
    dependencies: tuple["Run", ...]
    state_bytes: float
    disk_bytes: float
    completed_steps: int
    is_done: bool
    original: "Run | None" = None

    @property
    def remaining_steps(self) -> int:
        return 0 if self.original else max(0, self.config.total_steps - self.completed_steps)


class Plan(NamedTuple):
    record: StudyRecord  # With the automatic options and the inputs.
    tasks: list[Run]  # The arms' runs, seed by seed, so that added seeds change no index.


def plan_study(study: Study, root: Path, machine: Machine, max_workers: int) -> Plan:
    """Plans the runs of `study` in the directory `root`, which is only read.

    Args:
        study: The specification.
        root: The study directory, which may be new.
        machine: The resources that the automatic options are chosen for.
        max_workers: The limit on concurrent runs, or 0.

    Raises:
        UserError: A run would fail, two arms are identical, or a stored run has other settings.
    """
    return _Planner(study, root).make_plan(machine, max_workers)


def add_dependencies(runs: Iterable[Run], only_missing: bool = False) -> list[Run]:
    """Returns `runs` after the stages that they need, or only the stages that must be trained."""
    runs = list(runs)
    stages = [stage for run in runs for stage in run.dependencies]
    if only_missing:
        stages = [stage for stage in stages if stage.remaining_steps or not stage.is_done]
    return list(dict.fromkeys([*(add_dependencies(stages, only_missing) if stages else []), *runs]))


def _link_duplicates(tasks: list[Run]) -> list[Run]:
    """Returns `tasks` with an `original` for each new run that would repeat a stage's run."""

    def get_signature(run: Run) -> tuple[str, ...]:
        return tuple((run.config.to_settings() | {"workdir": ""}).values())

    stages = add_dependencies(stage for task in tasks for stage in task.dependencies)
    originals = {
        get_signature(stage): stage
        for stage in stages
        # A copy would continue the stage's W&B run.
        if stage.completed_steps <= stage.config.total_steps and not stage.config.wandb_project
    }

    def link_run(run: Run) -> Run:
        is_new = not (run.completed_steps or run.is_done)
        if originals and is_new and (stage := originals.get(get_signature(run))):
            return dataclasses.replace(run, dependencies=(*run.dependencies, stage), original=stage)
        return run

    return list(map(link_run, tasks))


class _Planner:
    def __init__(self, study: Study, root: Path) -> None:
        self._record, self._specs, self._root = study.record, study.specs, root
        self._stored = results.load_study_record(root) or study.record
        self._games = study.record.games or [""]
        self._inputs: dict[str, dict[str, str]] = {}
        self._fingerprinter = compatibility.InputFingerprinter(study.specs)
        self._automatic_options: dict[str, int] = {}
        self._machine = Machine([0], 0)
        self._load_curves = functools.cache(self._read_curves)
        self._get_config = functools.cache(self._make_config)
        self._get_sizes = functools.cache(self._validate_run)
        self._get_stage_steps = functools.cache(self._choose_stage_steps)
        self._get_run = functools.cache(self._make_run)
        self._arm_defaults = self._inherit_from_finished_donor()

    def make_plan(self, machine: Machine, max_workers: int) -> Plan:
        self._machine = machine
        self._automatic_options = self._choose_automatic_options(max_workers)
        for game in self._games:
            self._check_distinct_arms(game)
        tasks = [
            self._get_run(arm, seed, game)
            for seed in self._record.seeds
            for game in self._games
            for arm in self._record.arms
        ]
        record = dataclasses.replace(
            self._record, automatic_options=self._automatic_options, inputs=self._inputs
        )
        return Plan(record, _link_duplicates(tasks))

    def _get_run_game(self, name: str, game: str) -> str:
        """Returns the game in the id of `name`'s run, for a run of an arm in `game`."""
        return "" if "game" in self._specs[name].settings else game

    def _read_curves(self, name: str, game: str) -> dict[RunId, Curve]:
        """Returns the runs of `name` that have results, including those of other seeds."""
        seeds = dict.fromkeys([*self._record.seeds, *self._stored.seeds, 0])
        ids = (results.resolve_run_id(self._root, RunId(name, seed, game)) for seed in seeds)
        curves = {run: results.load_latest_curve(self._root, run) for run in ids}
        return {run: curve for run, curve in curves.items() if curve and curve.rows}

    def _find_stored_config(self, names: Iterable[str], games: Iterable[str]) -> Config | None:
        """Returns the settings of the first stored run of `names` in `games`."""
        for game in games:
            for name in names:
                for curve in self._load_curves(name, self._get_run_game(name, game)).values():
                    return results.parse_curve_config(curve)
        return None

    def _inherit_from_finished_donor(self) -> dict[str, Any]:
        """Returns the defaults of every arm's torso and frame flags: the first finished donor's."""
        for arm in self._record.arms:
            spec = self._specs[arm]
            stage = self._specs.get(spec.needs.get("transfer_from", ""))
            paths = stage.agents if stage else [spec.settings.get("transfer_from")]
            if not any(paths):
                continue
            config = make_config(spec.settings | {"transfer_from": paths[0]})
            with prefix_errors(arm):
                # An arm that has started keeps its own values, whatever the donor's are.
                source = self._find_stored_config([arm], self._games)
                source = source or initialization.load_donor(config).config
            flags = {"transfer_any_frames": config.transfer_any_frames}
            settings = initialization.inherit_donor_settings(flags, source)
            return {name: settings[name] for name in settings.keys() - flags.keys()}
        return {}

    def _get_settings(self, name: str, game: str) -> dict[str, Any]:
        defaults = self._arm_defaults if name in self._record.arms else {}
        return defaults | self._specs[name].settings | ({"game": game} if game else {})

    def _choose_automatic_options(self, max_workers: int) -> dict[str, int]:
        """Returns the study's earlier choices, or else the largest of the arms' choices."""
        game, machine, chosen = self._games[0], self._machine, {}
        configs = {
            name: make_config(self._get_settings(name, self._get_run_game(name, game)))
            for name, spec in self._specs.items()
            if not spec.agents
        }
        for option in _MACHINE_OPTIONS:
            names = [
                name
                for name, config in configs.items()
                if not getattr(config, option) and config.trainer in OPTIONS[option].trainers
            ]
            names = [name for name in names if name in self._record.arms] or names
            if option in self._stored.automatic_options or not names:
                continue
            if stored := self._find_stored_config(names, self._games):
                chosen[option] = getattr(stored, option)
                continue
            core_count = self._count_worker_cores({n: configs[n] for n in names}, max_workers)
            resolved = [
                registry.resolve_config(configs[n], machine.platform, core_count) for n in names
            ]
            chosen[option] = max(getattr(config, option) for config in resolved)
        return chosen | self._stored.automatic_options

    def _count_worker_cores(self, configs: dict[str, Config], max_workers: int) -> int:
        machine, state_bytes = self._machine, 0
        for name, config in configs.items():
            with prefix_errors(name):
                resolved = registry.resolve_config(config, machine.platform, len(machine.cores))
                run_bytes = registry.estimate_experience_bytes(resolved, machine.platform)
                state_bytes = max(state_bytes, run_bytes)
        run_count = len(self._record.arms) * len(self._record.seeds) * len(self._games)
        workers = resources.allocate_workers(
            machine,
            min(max_workers or run_count, run_count),
            state_bytes,
            max(1, *(config.num_devices for config in configs.values())),
        )
        return len(workers[-1].cores)

    def _make_config(self, name: str, game: str) -> Config:
        """Returns the resolved settings at seed 0, with the stages' names as their paths."""
        spec = self._specs[name]
        stages = {f: next(iter(self._specs[s].agents), s) for f, s in spec.needs.items()}
        config = make_config(self._get_settings(name, game) | stages)
        if stored := self._find_stored_config([name], [game]):
            config = config.inherit_automatic_options(stored)
        automatic = {
            option: value
            for option, value in self._automatic_options.items()
            if config.trainer in OPTIONS[option].trainers
        }
        stored = self._find_stored_config(self._record.arms, [game])
        if stored and stored.game == config.game:
            automatic |= {option: getattr(stored, option) for option in AUTOMATIC_GAME_OPTIONS}
        unset: dict[str, Any] = {
            key: value for key, value in automatic.items() if not getattr(config, key)
        }
        with prefix_errors(name):
            return registry.resolve_config(
                dataclasses.replace(config, **unset),
                self._machine.platform,
                len(self._machine.cores),
            )

    def _check_distinct_arms(self, game: str) -> None:
        def get_signature(name: str) -> tuple[Any, ...]:
            spec = self._specs[name]
            if spec.agents:
                return spec.agents
            config = self._get_config(name, self._get_run_game(name, game))
            settings = [
                text
                for flag, text in config.to_settings().items()
                if config.trainer in OPTIONS[flag].trainers and flag not in spec.needs
            ]
            stages = [(flag, get_signature(stage)) for flag, stage in sorted(spec.needs.items())]
            return (*settings, spec.is_shared, *stages)

        arms_by_signature: dict[tuple[Any, ...], str] = {}
        for arm in self._record.arms:
            if (other := arms_by_signature.setdefault(get_signature(arm), arm)) != arm:
                raise UserError(
                    f"the arms {other} and {arm} have identical settings; a flag on the command "
                    "line overrides both, so remove it or one of the arms"
                )

    def _validate_run(
        self, name: str, game: str, agents: tuple[tuple[str, str], ...]
    ) -> tuple[float, float]:
        """Refuses what the run would refuse, and returns its `state_bytes` and `disk_bytes`."""
        spec, paths = self._specs[name], dict[str, Any](agents)
        config = dataclasses.replace(self._get_config(name, game), **paths)
        if name in self._record.arms and not config.has_episode_score:
            raise UserError(f"--trainer={config.trainer} has no score to compare; make it a stage")
        needs_evaluation = self._record.score_metric == EVALUATION_METRIC
        if name in self._record.arms and needs_evaluation and not config.eval_every:
            raise UserError(f"--eval_every=0 leaves no score; set score to {REWARD_RATE_METRIC}")
        pending_flags = spec.needs.keys() - paths.keys()
        registry.validate_config(config, pending_flags)

        shapes = registry.get_parameter_shapes(config)
        if "transfer_from" in pending_flags:
            stage = spec.needs["transfer_from"]
            donor = self._get_config(stage, self._get_run_game(stage, game))
            initialization.select_layers_to_copy(
                config, shapes, donor, registry.get_parameter_shapes(donor)
            )
        elif config.transfer_from:
            agent = initialization.load_donor(config)
            initialization.select_layers_to_copy(config, shapes, agent.config, agent.params)
        else:
            initialization.check_no_transfer_flags(config)
        self._inputs[name] = self._fingerprinter.fingerprint_inputs(spec, config)
        self._check_stored_runs(name, game, config)

        agent_bytes = sum(4 * leaf.size for leaf in jax.tree.leaves(shapes))
        experience_bytes = registry.estimate_experience_bytes(config, self._machine.platform)
        state_bytes = 4 * agent_bytes + experience_bytes
        snapshot_count = config.total_steps // config.snapshot_every if config.snapshot_every else 0
        saved_fraction = 1.0
        if config.trainer in OPTIONS["replay_capacity"].trainers:  # Unused replay is not saved.
            saved_fraction = min(1, config.total_steps / config.replay_capacity)
        checkpoint_bytes = 4 * agent_bytes + saved_fraction * experience_bytes
        return state_bytes, 3 * checkpoint_bytes + (3 + snapshot_count) * agent_bytes

    def _check_stored_runs(self, name: str, game: str, config: Config) -> None:
        curves = self._load_curves(name, game)
        selected = {run: curve for run, curve in curves.items() if run.seed in self._record.seeds}
        for run, curve in (selected or curves).items():
            stored_inputs, inputs = self._stored.inputs.get(name), self._inputs[name]
            if changes := compatibility.describe_changes(curve, config, stored_inputs, inputs):
                raise UserError(
                    f"{run} in {self._root} cannot continue with {', '.join(changes)}; "
                    f"rename {name} and whatever needs it, or use a new --workdir"
                )

    def _choose_stage_steps(self, stage: str, game: str) -> int:
        """Returns a stage's length, which is fixed once a run has started from one of its runs."""
        total_steps = self._get_config(stage, game).total_steps
        stored = next((c for c in self._load_curves(stage, game).values() if c.is_finished), None)
        if not stored or (stored_steps := int(stored.settings["total_steps"])) == total_steps:
            return total_steps
        for name, spec in self._specs.items():
            games = [game] if game else self._games
            if stage in spec.needs.values() and self._find_stored_config([name], games):
                config = self._get_config(name, self._get_run_game(name, games[0]))
                if config.total_steps != total_steps:  # It is not a flag for the whole study.
                    raise UserError(
                        f"{name} in {self._root} has started from {stage} at --total_steps="
                        f"{stored_steps}, not {total_steps}; rename both, or use a new --workdir"
                    )
                log_message(f"{stage} stays at {stored_steps:,} steps, since {name} has used it")
                return stored_steps
        return total_steps

    def _make_run(self, name: str, seed: int, game: str) -> Run:
        spec, root = self._specs[name], self._root
        agents, dependencies = {}, {}
        for flag, stage_name in spec.needs.items():
            if (stage := self._specs[stage_name]).agents:
                agents[flag] = stage.agents[seed % len(stage.agents)]
            else:
                stage_game = self._get_run_game(stage_name, game)
                dependencies[flag] = self._get_run(
                    stage_name, seed * (not stage.is_shared), stage_game
                )
        config = self._get_config(name, game)
        with prefix_errors(f"{name} in {game}" if game else name):
            state_bytes, disk_bytes = self._get_sizes(name, game, tuple(agents.items()))

        run = results.resolve_run_id(root, RunId(name, seed, game))
        paths = {flag: getattr(config, flag) for flag in (*AGENT_FLAGS, "extension")} | agents
        changes: dict[str, Any] = {flag: _make_relative(path, root) for flag, path in paths.items()}
        changes |= {flag: str(stage.id.workdir) for flag, stage in dependencies.items()}
        if name not in self._record.arms:
            changes["total_steps"] = self._get_stage_steps(name, game)
        config = dataclasses.replace(config, seed=seed, workdir=str(run.workdir), **changes)
        saved_curve = results.load_saved_curve(root, run)
        is_done = bool(saved_curve and saved_curve.last_step >= config.total_steps)
        completed_steps = results.read_last_step(root / run.workdir)
        stages = tuple(dependencies.values())
        return Run(run, config, stages, state_bytes, disk_bytes, completed_steps, is_done)


def _make_relative(path: str, root: Path) -> str:
    return os.path.relpath(Path(path).resolve(), root.resolve()) if is_local_path(path) else path
