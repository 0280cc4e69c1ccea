"""Executes a study's unfinished runs, and reports on all of them."""

import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sb3_dueling.analysis.study import legacy
from sb3_dueling.analysis.study.devices import DEVICES, select_devices
from sb3_dueling.analysis.study.memory import estimate_run_bytes
from sb3_dueling.analysis.study.plan import JOB_FILE, LOG_FILE, RESULT_FILE, Job, plan_jobs
from sb3_dueling.analysis.study.progress import StudyProgress
from sb3_dueling.analysis.study.report import write_report
from sb3_dueling.analysis.study.study_file import read_study_file
from sb3_dueling.analysis.study.variants import BUILTIN_VARIANTS
from sb3_dueling.analysis.study.workers import Executor, LocalExecutor, Trial, connect_to_ray
from sb3_dueling.zoo.recipes import Recipe

# The last line of a traceback, such as "gymnasium.error.NameNotFound: ..."
_EXCEPTION_PATTERN = re.compile(r"[\w.]*(Error|Exception|error\.)\w*(:|$)")


def select_variants(names: Sequence[str] | None, study_file: str | Path | None) -> dict[str, Recipe]:
    """
    The overrides of each variant in ``names``: by default of all in the file, or else of the built-in ones.

    A grid's name selects all of its variants.
    """
    grids = read_study_file(study_file) if study_file else {}
    known: dict[str, dict[str, Recipe]] = {name: {name: {}} for name in BUILTIN_VARIANTS}
    known |= {name: {name: overrides} for grid in grids.values() for name, overrides in grid.items()} | grids
    for name in names or ():
        if name not in known:
            raise ValueError(f"Unknown variant {name!r}: choose from {', '.join(known)}, or define it in a study file.")
    return {variant: overrides for name in names or grids or known for variant, overrides in known[name].items()}


def _has_progress(directory: Path) -> bool:
    return (directory / RESULT_FILE).exists() or any(directory.rglob("*.zip"))


def _is_legacy_study(output_directory: Path) -> bool:
    directories = (path.parent for path in output_directory.glob(f"*/*/seed_*/{JOB_FILE}"))
    return any(Job.read(directory).format == 1 for directory in directories if _has_progress(directory))


def _check_saved_job(directory: Path, job: Job) -> None:
    saved = Job.read(directory)
    if saved.env_definition is None:
        saved = legacy.upgrade_job(saved, job)
    if saved != job:
        raise ValueError(
            f"{directory} holds a run with other settings ({', '.join(saved.list_differences(job))}). Choose another "
            "output directory, or delete that run."
        )


def prepare_directories(output_directory: Path, jobs: Sequence[Job]) -> None:
    """Write each job into its directory, unless any of these holds results of other settings."""
    for job in jobs:
        if _has_progress(output_directory / job.name):
            _check_saved_job(output_directory / job.name, job)
    for job in jobs:
        job.write(output_directory / job.name)


def _execute_job(executor: Executor, trial: Trial, stop_event: threading.Event) -> str | None:
    """Return the error, if the run ended without a result."""
    log_path = trial.directory / LOG_FILE
    offset = log_path.stat().st_size if log_path.exists() else 0
    executor.run_trial(trial, stop_event)
    if (trial.directory / RESULT_FILE).exists():
        return None
    lines = log_path.read_bytes()[offset:].decode(errors="replace").splitlines()
    errors = [line for line in lines if _EXCEPTION_PATTERN.match(line)]
    return errors[-1] if errors else "the process ended without a result"


def _execute_jobs(
    executor: Executor, output_directory: Path, jobs: Sequence[Job], n_jobs: int | None, device: str, bar: StudyProgress
) -> dict[str, str]:
    """Return the error of each failed run, by name."""
    gpu_count = executor.count_gpus()
    devices = select_devices(jobs, device, gpu_count)
    if gpu_count:
        bar.write("Devices: " + ", ".join(f"{env_id} on {name}" for env_id, name in devices.items()) + ".")
    # The estimate creates an env, and is the same for all seeds.
    run_bytes = {key: estimate_run_bytes(job) for key, job in {(job.env_id, job.variant): job for job in jobs}.items()}
    bytes_by_job = [run_bytes[job.env_id, job.variant] for job in jobs]
    requested_count = min(n_jobs or executor.count_cores(), len(jobs))
    worker_count = min(requested_count, executor.count_runs_that_fit(bytes_by_job))
    if worker_count < requested_count:
        bar.write(
            f"Running {worker_count} at a time instead of {requested_count}: a run needs up to "
            f"{max(bytes_by_job) / 1e9:.1f} GB of memory."
        )

    failures = {}
    stop_event = threading.Event()
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            futures = {}
            for job, size in zip(jobs, bytes_by_job, strict=True):
                trial = Trial(output_directory / job.name, size, devices[job.env_id], partial(bar.set_steps, job.name))
                futures[pool.submit(_execute_job, executor, trial, stop_event)] = job.name
            for future in as_completed(futures):
                name = futures[future]
                if error := repr(future.exception()) if future.exception() else future.result():
                    failures[name] = error
                    bar.write(f"{name} failed: {error} (see {output_directory / name / LOG_FILE})")
                bar.finish_run(name)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            stop_event.set()
    return failures


def run_study(
    env_ids: Sequence[str],
    output: str | Path,
    variants: Sequence[str] | None = None,
    seeds: Sequence[int] = (1, 2, 3),
    n_timesteps: int | None = None,
    study_file: str | Path | None = None,
    n_episodes: int = 20,
    minutes: float | None = None,
    threshold: float | None = None,
    n_jobs: int | None = None,
    ray_address: str | None = None,
    progress: bool = True,
    gym_packages: Sequence[str] = (),
    env_kwargs: Mapping[str, Any] | None = None,
    n_evaluations: int = 10,
    device: str = "auto",
    runs_per_gpu: int = 4,
) -> pd.DataFrame:
    """
    Train every variant on every env with every seed, and write ``results.csv``, ``report.html`` and the plots.

    Called again, it skips finished runs, resumes stopped ones and retries failed ones.

    :param env_ids: Gymnasium ids, each ``Id`` or ``module:Id``
    :param output: The study's directory
    :param variants: ``dqn``, ``ddqn``, ``dueling_dqn``, ``dueling_ddqn`` or names from the study file; by default all
        of the file's, or else those four
    :param seeds: One run each
    :param n_timesteps: Timesteps per run; by default each recipe's
    :param study_file: YAML that maps more variants' names to their hyperparameter overrides. A list of values
        expands to a grid.
    :param n_episodes: Episodes in each evaluation
    :param minutes: Limit on each run's training time
    :param threshold: Score for ``steps_to_threshold``; by default the env's own, or on Atari a human's
    :param n_jobs: The most runs at a time, each on one thread; by default one per core. Fewer run if memory is short.
    :param ray_address: A Ray cluster to run on
    :param progress: Whether to show a progress bar
    :param gym_packages: Modules that register envs. Each run is a process that imports them.
    :param env_kwargs: Arguments of every env's constructor, as Python literals
    :param n_evaluations: Evenly spaced evaluations of each run, of which the last is its score
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"``: a GPU, if there is one, for envs with images or grids
    :param runs_per_gpu: The most runs that share one GPU
    :return: The table in ``results.csv``; a failed run has its cause in ``error``
    :raises ValueError: If the study file is invalid, or ``output`` holds a run with other settings
    """
    for parameter, value in {"n_jobs": n_jobs, "runs_per_gpu": runs_per_gpu}.items():
        if value is not None and value < 1:
            raise ValueError(f"{parameter} must be >= 1, got {value}.")
    if device not in DEVICES:
        raise ValueError(f"device must be one of {DEVICES}, got {device!r}.")
    output_directory = Path(output).resolve()
    overrides = select_variants(variants, study_file)
    recipes = legacy.get_legacy_recipes() if _is_legacy_study(output_directory) else None
    jobs = plan_jobs(
        env_ids, overrides, seeds, n_timesteps, n_episodes, minutes, gym_packages, env_kwargs, recipes, n_evaluations
    )
    prepare_directories(output_directory, jobs)

    failures = {}
    if unfinished := [job for job in jobs if not (output_directory / job.name / RESULT_FILE).exists()]:
        with (
            connect_to_ray(ray_address, runs_per_gpu)
            if ray_address
            else nullcontext(LocalExecutor(runs_per_gpu)) as executor,
            closing(StudyProgress(unfinished, len(jobs), progress)) as bar,
        ):
            if recipes:
                bar.write(f"{output} was started by sb3-dueling 0.1.0, and keeps that version's recipes.")
            failures = _execute_jobs(executor, output_directory, unfinished, n_jobs, device, bar)
    return write_report(output_directory, jobs, failures, threshold)
