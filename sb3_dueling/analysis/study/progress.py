"""Counts a study's steps: each run writes its timestep to a file, and one progress bar shows their sum."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling.analysis.progress_bars import create_progress_bar
from sb3_dueling.analysis.study.plan import Job

# Hidden, so that it is not among the files that a Ray node sends back.
_STEP_FILE = ".steps"
_REPORT_SECONDS = 0.5


class StepReporter(BaseCallback):
    """Writes the timestep into the working directory, which is the run's."""

    _next_report_time = 0.0

    def _on_step(self) -> bool:
        if (now := time.monotonic()) >= self._next_report_time:
            self._next_report_time = now + _REPORT_SECONDS
            Path(_STEP_FILE).write_text(str(self.num_timesteps))
        return True

    def _on_training_end(self) -> None:
        Path(_STEP_FILE).write_text(str(self.num_timesteps))


def read_step_count(directory: Path) -> int:
    """0 before the run has started, and while the file is being rewritten."""
    path = directory / _STEP_FILE
    return int(path.read_text() or 0) if path.exists() else 0


class StudyProgress:
    """
    A bar over the timesteps of ``jobs``. Its methods may be called from any thread.

    :param run_count: The runs of the whole study, including those that finished earlier
    """

    def __init__(self, jobs: Sequence[Job], run_count: int, is_visible: bool) -> None:
        self._totals = {job.name: job.n_timesteps for job in jobs}
        self._step_counts = dict.fromkeys(self._totals, 0)
        self._run_count, self._finished_count = run_count, run_count - len(jobs)
        self._lock = threading.Lock()
        self._bar = create_progress_bar(
            is_visible,
            desc=self._describe_runs(),
            total=sum(self._totals.values()),
            unit="step",
            unit_scale=True,
            smoothing=0,
            miniters=0,
        )

    def _describe_runs(self) -> str:
        return f"{self._finished_count}/{self._run_count} runs"

    def set_steps(self, name: str, step_count: int) -> None:
        with self._lock:
            increase = max(min(step_count, self._totals[name]) - self._step_counts[name], 0)
            self._step_counts[name] += increase
            self._bar.update(increase)

    def finish_run(self, name: str) -> None:
        with self._lock:
            # A failure or a time limit ends a run before its last timestep.
            self._bar.total -= self._totals[name] - self._step_counts[name]
            self._finished_count += 1
            self._bar.set_description_str(self._describe_runs())

    def write(self, message: str) -> None:
        self._bar.write(message)

    def close(self) -> None:
        self._bar.close()
