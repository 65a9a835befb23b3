"""The `study` command."""

from pathlib import Path
from typing import Any

import jax

from jaxdqn.cli import report
from jaxdqn.config.config import OPTIONS, Config, make_config
from jaxdqn.errors import UserError
from jaxdqn.runtime.console import log_message
from jaxdqn.studies import cost, plan, resources, results, scheduler, spec
from jaxdqn.studies.plan import Run
from jaxdqn.studies.pool import WorkerPool, WorkerResources
from jaxdqn.studies.report import check_output_directory
from jaxdqn.studies.resources import Machine

# The flags that replace a study file's top-level key of the same name.
_KEY_FLAGS = ("seeds", "games", "source_games", "score", "margin", "baseline")


def run(config: Config, given: set[str]) -> None:
    """Plans a study, executes the runs that it lacks, and writes its report."""
    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the workers.
    root, study = Path(config.workdir), _load_study(config, given)
    results.load_study_record(root)
    check_output_directory(Path(config.output or root))
    backends = {
        own.settings.get("backend", "auto") for own in study.specs.values() if not own.agents
    }
    machine = resources.detect_machine(backends.pop() if len(backends) == 1 else "auto")
    max_workers = config.parallel if config.task is None else 1
    record, tasks = plan.plan_study(study, root, machine, max_workers)
    runs = _select_runs(tasks, config.task)
    workers = _allocate_workers(machine, runs, max_workers)
    if config.dry_run:
        print(_format_listing(tasks, runs), _format_totals(runs, workers, machine), sep="\n")
        with WorkerPool[Any](workers, Path()) as pool:
            print(_format_duration(runs, cost.measure_runs(pool, runs, root), len(workers)), end="")
        return

    if results.save_study_record(root, record).automatic_options != record.automatic_options:
        # Another task of an array job has chosen first.
        runs = _select_runs(plan.plan_study(study, root, machine, max_workers).tasks, config.task)
    log_message(_format_totals(runs, workers, machine))
    with WorkerPool[Any](workers, root) as pool:
        seconds_per_step = cost.measure_runs(pool, runs, root) if config.task is None else {}
        if seconds_per_step:
            log_message(_format_duration(runs, seconds_per_step, len(workers)).strip())
        failed_runs = scheduler.execute_runs(pool, root, runs, seconds_per_step)
    if config.task is None:
        report.run(config, given)
    if failed_runs:
        names = ", ".join(map(str, failed_runs[:10])) + ", ..." * (len(failed_runs) > 10)
        raise ChildProcessError(f"{names} failed (see {root / 'logs'}); the same command retries")


def _load_study(config: Config, given: set[str]) -> spec.Study:
    keys = {name: value for name in given & {*_KEY_FLAGS} if (value := getattr(config, name))}
    run_flags = (given & OPTIONS.keys()) - {"workdir"}
    flags = {name: getattr(config, name) for name in run_flags if OPTIONS[name].trainers}
    defaults = make_config({"extension": config.extension}).get_extension_values()
    for name, value in config.get_extension_values().items():
        if name in given or value != defaults.get(name):
            flags[name] = value
    if not config.study:
        return spec.make_study({"seeds": config.seeds} | keys, flags)
    if config.source_game:
        raise UserError("--source_game makes a study without a file; remove it or --study")
    return spec.read_study(Path(config.study), keys, flags)


def _select_runs(tasks: list[Run], task_index: int | None) -> list[Run]:
    if task_index is not None and task_index >= len(tasks):
        raise UserError(f"--task={task_index}: give an index from 0 to {len(tasks) - 1}")
    selected = tasks if task_index is None else [tasks[task_index]]
    return plan.add_dependencies((run for run in selected if not run.is_done), only_missing=True)


def _allocate_workers(machine: Machine, runs: list[Run], max_workers: int) -> list[WorkerResources]:
    device_count = max([1, *(run.config.num_devices for run in runs)])
    for run in runs:
        limit_bytes = resources.get_state_limit(machine, run.config.num_devices or 1)
        if run.state_bytes > limit_bytes:
            raise UserError(
                f"{run.id} needs {run.state_bytes / 1e9:.1f} GB of {machine.platform.upper()} "
                f"memory, and {max(0, limit_bytes) / 1e9:.1f} GB are free for it; "
                "lower --replay_capacity or --num_envs"
            )
    state_bytes = max((run.state_bytes for run in runs), default=0)
    max_count = min(max_workers or len(runs), len(runs))
    return resources.allocate_workers(machine, max_count, state_bytes, device_count)


def _format_listing(tasks: list[Run], runs: list[Run]) -> str:
    indices, pending = {task: str(index) for index, task in enumerate(tasks)}, set(runs)
    all_runs = plan.add_dependencies(tasks)
    width = max(len(str(run.id)) for run in all_runs)
    lines = [f"{'task':>5}  {'run':<{width}}{'steps':>14}{'memory':>10}{'disk':>10}"]
    for run in all_runs:
        memory_bytes = run.state_bytes + resources.PROCESS_BYTES
        lines.append(
            f"{indices.get(run, 'stage'):>5}  {run.id!s:<{width}}{run.config.total_steps:>14,}"
            f"{memory_bytes / 1e9:>7.1f} GB{run.disk_bytes / 1e9:>7.1f} GB"
            + ("  done" if run.is_done and run not in pending else "")
            + (f"  a copy of {run.original.id}" if run.original else "")
        )
    return "\n".join(lines)


def _format_totals(runs: list[Run], workers: list[WorkerResources], machine: Machine) -> str:
    if not runs:
        return "0 runs to do"
    host_bytes = resources.estimate_host_bytes(machine, max(run.state_bytes for run in runs))
    return (
        f"{len(runs)} runs to do, {len(workers)} at a time: "
        f"{sum(run.remaining_steps for run in runs):,} steps, "
        f"{len(workers) * host_bytes / 1e9:.1f} GB of host memory, "
        f"and at most {sum(run.disk_bytes for run in runs) / 1e9:.1f} GB of disk"
    )


def _format_duration(runs: list[Run], seconds_per_step: dict[Run, float], worker_count: int) -> str:
    """Returns a line with the estimated time, or "" if nothing was measured."""
    if not seconds_per_step:
        return ""
    duration = cost.format_duration(cost.estimate_seconds(seconds_per_step, worker_count))
    omitted = ["evaluations"] if any(run.config.eval_every for run in runs) else []
    if step_count := sum(run.remaining_steps for run in runs if run not in seconds_per_step):
        omitted.append(f"{step_count:,} steps that could not be timed")
    return f"About {duration} on this machine{', plus ' * bool(omitted)}{' and '.join(omitted)}\n"
