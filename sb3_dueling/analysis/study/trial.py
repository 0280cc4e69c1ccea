"""One run of a study, as a process whose working directory is the run's. It stops when its standard input closes."""

import json
import os
import signal
import sys
import threading
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3 import train
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import LogEveryNTimesteps

from sb3_dueling.analysis.study.evaluation import Evaluator
from sb3_dueling.analysis.study.plan import RESULT_FILE, Job
from sb3_dueling.analysis.study.progress import StepReporter
from sb3_dueling.files import atomic_write
from sb3_dueling.serialization.archive import CHECKPOINT_NAME, read_saved_attributes
from sb3_dueling.zoo.env_registry import register_envs
from sb3_dueling.zoo.episode_log import EpisodeLogger, TimedCallback, get_duration
from sb3_dueling.zoo.recipes import ALGORITHM_NAME
from sb3_dueling.zoo.registration import register
from sb3_dueling.zoo.run_directory import ZooRunDirectory

_LOG_COUNT, _MIN_LOG_INTERVAL, _MAX_LOG_INTERVAL = 100, 100, 5000


class StopAfter(TimedCallback):
    """Ends training after ``seconds``. A run directory's ``config.yml`` refers to this class by name."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def _on_step(self) -> bool:
        return self.get_elapsed_seconds() < self.seconds


class _TrialManager(ExperimentManager):
    """Gives every zoo algorithm the same logs and evaluations, and writes the run's result."""

    def __init__(
        self, job: Job, earlier_seconds: float, stop_event: threading.Event, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.job, self.earlier_seconds, self.stop_event = job, earlier_seconds, stop_event
        self.tensorboard_log = "tensorboard"

    def learn(self, model: BaseAlgorithm) -> None:
        directory = ZooRunDirectory.find(Path(self.save_path))
        assert directory is not None
        self.evaluator = Evaluator(self.job, directory, self.callbacks, self.earlier_seconds, self.stop_event)
        # In steps, since the zoo's interval is in episodes for some algorithms and in iterations for others.
        log_interval = min(max(self.job.n_timesteps // _LOG_COUNT, _MIN_LOG_INTERVAL), _MAX_LOG_INTERVAL)
        self.callbacks += [self.evaluator, StepReporter(), LogEveryNTimesteps(log_interval)]
        if self.algo != ALGORITHM_NAME:
            self.callbacks.append(EpisodeLogger(directory.path))
        super().learn(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        super().save_trained_model(model)
        scores, overestimation = self.evaluator.evaluate()
        model.logger.close()
        result = {
            "steps": model.num_timesteps,
            "scores": scores,
            "overestimation": overestimation,
            "run": Path(self.save_path).as_posix(),
            "device": model.device.type,
        }
        with atomic_write(RESULT_FILE) as stream:
            stream.write(json.dumps(result).encode())


def _register_env(job: Job) -> None:
    """Import and construct the env where the study was started, so that it finds the files that the user named."""
    # A cluster node may not have that directory.
    directory = job.working_directory if Path(job.working_directory).is_dir() else "."
    with chdir(directory):
        register_envs(job.gym_packages)
    spec = gym.spec(job.env_id)
    make_env = spec.make

    def make_env_in_directory(**kwargs: Any) -> gym.Env:
        with chdir(directory):
            return make_env(**kwargs)

    spec.make = make_env_in_directory  # type: ignore[method-assign]


def _find_checkpoint_directory(job: Job) -> ZooRunDirectory | None:
    """The last run directory with a checkpoint. The zoo numbers a new one each time that it is started."""
    paths = [path.parent for path in Path(job.algo).glob(f"*_[0-9]*/{CHECKPOINT_NAME}")]
    return ZooRunDirectory.find(max(paths, key=lambda path: int(path.name.rsplit("_", 1)[1]))) if paths else None


def _train(job: Job, device: str, stop_event: threading.Event) -> None:
    config = dict(job.config)
    arguments = ["--algo", job.algo, "--env", job.env_id, "--seed", str(job.seed), "-f", ".", "-conf", "recipe.yml"]
    if job.gym_packages:
        arguments += ["--gym-packages", *job.gym_packages]
    if job.env_kwargs:
        arguments += ["--env-kwargs", *(f"{name}:{source}" for name, source in job.env_kwargs.items())]
    elapsed_seconds = 0.0
    if directory := _find_checkpoint_directory(job):
        checkpoint = directory.path.relative_to(Path.cwd()) / CHECKPOINT_NAME
        saved = read_saved_attributes(checkpoint)
        # A run stopped just as it ended takes one more step, for the zoo to write its final model.
        arguments += ["-i", str(checkpoint), "-n", str(max(saved["_total_timesteps"] - saved["num_timesteps"], 1))]
        elapsed_seconds = get_duration(directory.read_episodes_until(saved["num_timesteps"]))
    if job.minutes is not None:
        callbacks = config.get("callback") or []
        time_limit = {f"{__name__}.{StopAfter.__name__}": {"seconds": job.minutes * 60 - elapsed_seconds}}
        config["callback"] = [*(callbacks if isinstance(callbacks, list) else [callbacks]), time_limit]
    Path("recipe.yml").write_text(yaml.safe_dump({job.env_id: config}), encoding="utf-8")
    sys.argv[1:] = [*arguments, "--device", device, "--num-threads", "1", "--eval-freq", "-1", "--log-interval", "-2"]
    train.ExperimentManager = partial(_TrialManager, job, elapsed_seconds, stop_event)  # type: ignore[misc, assignment]
    train.train()


def _stop_with_parent(stop_event: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)
    stop_event.set()


def main(device: str) -> None:
    stop_event = threading.Event()
    threading.Thread(target=_stop_with_parent, args=[stop_event], daemon=True).start()
    register()
    job = Job.read(Path())
    _register_env(job)
    _train(job, device, stop_event)
