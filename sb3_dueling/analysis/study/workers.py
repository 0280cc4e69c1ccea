"""Executes a study's trials, on this machine or on a Ray cluster."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import product
from pathlib import Path
from queue import PriorityQueue
from typing import Any, NamedTuple, Protocol

import psutil
import torch as th

from sb3_dueling.analysis.study import devices, memory
from sb3_dueling.analysis.study.plan import LOG_FILE, RESULT_FILE
from sb3_dueling.analysis.study.progress import read_step_count
from sb3_dueling.files import atomic_write
from sb3_dueling.memory import get_memory_limit

#: File contents by relative path
type Files = dict[str, bytes]

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_POLL_SECONDS = 0.5


class Trial(NamedTuple):
    """
    :param directory: Holds the job
    :param memory_bytes: Its estimated peak memory
    :param device: ``"cpu"`` or ``"cuda"``
    :param report_steps: Called with the run's timestep while it trains
    """

    directory: Path
    memory_bytes: int
    device: str
    report_steps: Callable[[int], None]


class Executor(Protocol):
    def count_cores(self) -> int: ...

    def count_gpus(self) -> int: ...

    def count_runs_that_fit(self, run_bytes: Sequence[int]) -> int:
        """How many runs of these sizes may be passed to ``run_trial`` at a time."""

    def run_trial(self, trial: Trial, stop_event: threading.Event) -> None:
        """Run the trial until it ends, or until it has saved after ``stop_event`` was set."""


class _TrialProcess:
    def __init__(self, directory: Path, device: str, gpu_id: str | None = None) -> None:
        # The trial has another working directory, and must import what this process does, such as a clone of the zoo.
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        variables = os.environ | _ONE_THREAD | {"PYTHONPATH": python_path}
        if gpu_id is not None:
            variables[devices.VISIBLE_GPUS_VARIABLE] = gpu_id
        with (directory / LOG_FILE).open("ab") as log:
            # A session of its own shields it from Ctrl-C, which the zoo would treat as the end of training.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"from {__package__}.trial import main; main({device!r})"],
                cwd=directory,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def poll(self, stop: bool) -> bool:
        """Wait briefly, after telling the trial to save and exit if ``stop``. Return whether it has exited."""
        assert self._process.stdin is not None
        if stop:
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
            self._process.stdin.close()
        return self._process.returncode is not None


class LocalExecutor:
    def __init__(self, runs_per_gpu: int) -> None:
        self._gpu_ids = devices.list_gpu_ids()
        # Ordered by slot first, so that a run gets the GPU with the lowest free slot, and the GPUs fill evenly.
        self._free_slots: PriorityQueue[tuple[int, str]] = PriorityQueue()
        for slot in product(range(runs_per_gpu), self._gpu_ids):
            self._free_slots.put(slot)

    def count_gpus(self) -> int:
        return len(self._gpu_ids)

    def count_cores(self) -> int:
        # Torch counts physical cores, and respects the process's affinity and OMP_NUM_THREADS.
        return th.get_num_threads()

    def count_runs_that_fit(self, run_bytes: Sequence[int]) -> int:
        return memory.count_runs_that_fit(run_bytes, get_memory_limit() - psutil.Process().memory_info().rss)

    def run_trial(self, trial: Trial, stop_event: threading.Event) -> None:
        with self._reserve_gpu() if trial.device == "cuda" else nullcontext() as gpu_id:
            if stop_event.is_set():
                return
            process = _TrialProcess(trial.directory, trial.device, gpu_id)
            while not process.poll(stop_event.is_set()):
                trial.report_steps(read_step_count(trial.directory))

    @contextmanager
    def _reserve_gpu(self) -> Iterator[str]:
        slot = self._free_slots.get()
        try:
            yield slot[1]
        finally:
            self._free_slots.put(slot)


def _write_files(directory: Path, contents: Files) -> None:
    # The result marks a run as finished, so it is written last.
    for name in sorted(contents, key=lambda name: name == RESULT_FILE):
        path = directory / name
        if not path.resolve().is_relative_to(directory.resolve()):
            raise ValueError(f"A worker sent the file {name}, which is outside the run's directory.")
        with atomic_write(path) as stream:
            stream.write(contents[name])


def _get_modification_times(directory: Path) -> dict[str, int]:
    paths = filter(Path.is_file, directory.rglob("[!.]*"))
    return {path.relative_to(directory).as_posix(): path.stat().st_mtime_ns for path in paths}


class _RemoteTrial:
    """A trial in a temporary directory on a cluster node, whose files are transferred through Ray."""

    def __init__(self, contents: Files, device: str) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._directory = Path(self._temporary_directory.name)
        _write_files(self._directory, contents)
        self._sent_times = _get_modification_times(self._directory)
        # Ray has restricted this process, and so its child, to the GPU that it assigned.
        self._process = _TrialProcess(self._directory, device)

    def poll(self, stop: bool) -> tuple[bool, int, Files]:
        """Also returns the run's timestep, and the changed files after each checkpoint and at the end."""
        has_exited, step_count = self._process.poll(stop), read_step_count(self._directory)
        times = _get_modification_times(self._directory)
        changed = [name for name, time in times.items() if self._sent_times.get(name) != time]
        if not has_exited and not any(name.endswith(".zip") for name in changed):
            return False, step_count, {}
        self._sent_times = times
        contents = {name: (self._directory / name).read_bytes() for name in changed}
        if has_exited:
            self._temporary_directory.cleanup()
        return has_exited, step_count, contents


class _RayExecutor:
    def __init__(self, runs_per_gpu: int) -> None:
        self._runs_per_gpu = runs_per_gpu

    def count_gpus(self) -> int:
        import ray

        return int(ray.cluster_resources().get("GPU", 0))

    def count_cores(self) -> int:
        import ray

        return max(int(ray.cluster_resources().get("CPU", 1)), 1)

    def count_runs_that_fit(self, run_bytes: Sequence[int]) -> int:
        return len(run_bytes)  # Ray starts each trial only on a node with the memory that it requests.

    def run_trial(self, trial: Trial, stop_event: threading.Event) -> None:
        import ray

        directory, gpu_fraction = trial.directory, (trial.device == "cuda") / self._runs_per_gpu
        # A request that no node can meet would wait forever.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        node_bytes = max(node.get("memory", 0) for node in nodes if node.get("GPU", 0) >= gpu_fraction)
        request = ray.remote(num_cpus=1, num_gpus=gpu_fraction, memory=int(min(trial.memory_bytes, node_bytes)))
        contents = {name: (directory / name).read_bytes() for name in _get_modification_times(directory)}
        # Ray's annotations do not describe an actor's methods.
        actor: Any = request(_RemoteTrial).remote(contents, trial.device)
        try:
            ready = actor.__ray_ready__.remote()
            while not ray.wait([ready], timeout=_POLL_SECONDS)[0]:
                if stop_event.is_set():
                    return
            has_exited = False
            while not has_exited:
                has_exited, step_count, contents = ray.get(actor.poll.remote(stop_event.is_set()))
                trial.report_steps(step_count)
                _write_files(directory, contents)
        finally:
            ray.kill(actor)


@contextmanager
def connect_to_ray(address: str, runs_per_gpu: int) -> Iterator[Executor]:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('Ray is missing: run pip install ".[ray]" in the sb3-dueling checkout.') from error

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with ray.init(address, log_to_driver=False, logging_level=logging.ERROR):
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's own handler reports SIGTERM as a crash.
        yield _RayExecutor(runs_per_gpu)
