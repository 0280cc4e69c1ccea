"""Evaluates a run during training and at its end, each time in the same way and on the same episodes."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import set_random_seed

from sb3_dueling.analysis.study.plan import EVALUATIONS_FILE, Job
from sb3_dueling.analysis.values import get_step_limit, measure_values
from sb3_dueling.envs.inspection import is_atari_id
from sb3_dueling.files import atomic_write
from sb3_dueling.zoo.episode_log import EPISODE_COLUMNS, TimedCallback, read_episode_log
from sb3_dueling.zoo.run_directory import ZooRunDirectory

# Keeps the evaluation's episodes apart from training's, whose envs are seeded from the run's seed up.
_SEED_OFFSET = 10_000
_MAX_ENV_COUNT = 10


class _StudyStoppedError(Exception):
    """Abandons an evaluation, so that the run saves its checkpoint without waiting for it."""


@contextmanager
def _use_separate_random_state(seed: int, space_rng: np.random.Generator) -> Iterator[None]:
    """SB3's other algorithms, and some envs, draw from the same generators in evaluation as in training."""
    python_state, numpy_state, space_state = random.getstate(), np.random.get_state(), space_rng.bit_generator.state
    with th.random.fork_rng([th.cuda.current_device()] if th.cuda.is_initialized() else []):
        set_random_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            space_rng.bit_generator.state = space_state


class Evaluator(TimedCallback):
    """
    Maintains ``evaluations.csv`` in the working directory. The caller makes the last evaluation, after training.

    :param directory: The zoo's directory of this attempt, which defines the env
    :param callbacks: The run's callbacks. An evaluation's duration is excluded from their training times.
    :param earlier_seconds: The training time of the attempts that this one resumes
    :param stop_event: Set when the study is stopped
    """

    def __init__(
        self,
        job: Job,
        directory: ZooRunDirectory,
        callbacks: Sequence[BaseCallback],
        earlier_seconds: float,
        stop_event: threading.Event,
    ) -> None:
        super().__init__(earlier_seconds)
        self.job, self.directory, self.callbacks, self.stop_event = job, directory, callbacks, stop_event

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._rows: list[list[float]] = []
        if (path := Path(EVALUATIONS_FILE)).exists():
            # Those after the checkpoint evaluated weights that were lost.
            self._rows = [row for row in read_episode_log(path).to_numpy().tolist() if row[0] <= self.num_timesteps]
        self._evaluation_count = self._count_due_evaluations(*self._rows[-1][:2]) if self._rows else 0

    def _count_due_evaluations(self, step_count: float, seconds: float) -> int:
        """By steps or by the time limit, whichever will end the run."""
        count = step_count * self.job.n_evaluations // max(self.job.n_timesteps, 1)
        if self.job.minutes is not None:
            count = max(count, seconds * self.job.n_evaluations // (self.job.minutes * 60))
        return int(count)

    def _on_step(self) -> bool:
        due_count = self._count_due_evaluations(self.num_timesteps, self.get_elapsed_seconds())
        if self._evaluation_count < due_count < self.job.n_evaluations:
            self._evaluation_count = due_count
            with suppress(_StudyStoppedError):
                self.evaluate()
        return True

    def evaluate(self) -> tuple[list[float], float]:
        """Add a point to the curve. Return each episode's score, and the overestimation."""
        start_time, training_seconds, step_count = (
            time.monotonic(),
            self.get_elapsed_seconds(),
            self.model.num_timesteps,
        )
        with _use_separate_random_state(self.job.seed + _SEED_OFFSET, self.model.action_space.np_random):
            scores, overestimation = self._run_episodes()
        mean_score = float(np.mean(scores)) if scores else np.nan
        self._rows = [*(row for row in self._rows if row[0] < step_count), [step_count, training_seconds, mean_score]]
        table = pd.DataFrame(self._rows, columns=EPISODE_COLUMNS).astype({"steps": int}).round({"seconds": 3})
        with atomic_write(EVALUATIONS_FILE) as stream:
            table.to_csv(stream, index=False)
        self.logger.record("eval/mean_reward", mean_score)
        if not np.isnan(overestimation):
            self.logger.record("value/overestimation", overestimation)
        self.logger.dump(step_count)
        for callback in self.callbacks:
            if isinstance(callback, TimedCallback):
                callback.exclude_seconds(time.monotonic() - start_time)
        return scores, overestimation

    def _run_episodes(self) -> tuple[list[float], float]:
        job, model = self.job, self.model
        if (normalizer := model.get_vec_normalize_env()) is not None:
            normalizer.save(str(self.directory.statistics_path))
        with closing(self.directory.make_env(job.seed + _SEED_OFFSET, min(job.n_episodes, _MAX_ENV_COUNT))) as env:
            if isinstance(model, DQN):
                step_limit = get_step_limit(job.env_id, job.get_env_kwargs())
                report = measure_values(model, env, job.n_episodes, step_limit, job.seed, self._check_stop_event)
                return report.scores.astype(float).tolist(), report.overestimation
            rewards, _ = evaluate_policy(
                model,
                env,
                job.n_episodes,
                deterministic=not is_atari_id(job.env_id),
                callback=self._check_stop_event,
                return_episode_rewards=True,
            )
            return np.array(rewards, float).tolist(), np.nan

    def _check_stop_event(self, *_: object) -> None:
        if self.stop_event.is_set():
            raise _StudyStoppedError
