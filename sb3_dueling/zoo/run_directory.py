"""Reads a run directory as the zoo's ``train`` writes it."""

import io
import os
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import yaml
from stable_baselines3.common.monitor import get_monitor_files
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_dueling.serialization.archive import CHECKPOINT_NAME, read_saved_attributes
from sb3_dueling.zoo.env_registry import register_envs
from sb3_dueling.zoo.episode_log import EPISODE_COLUMNS, EPISODE_LOG_NAME, get_duration, read_episode_log
from sb3_dueling.zoo.recipes import Recipe, list_env_wrappers

_ATARI_FRAME_SKIP = 4
_STATISTICS_NAME = "vecnormalize.pkl"


def _read_yaml(path: Path) -> dict[str, Any]:
    # The zoo writes Python objects into these. A model is a pickle too, so a run directory must be trusted anyway.
    return dict(yaml.load(path.read_text(encoding="utf-8"), Loader=yaml.UnsafeLoader))


def make_recipe_env(
    env_id: str, recipe: Recipe, env_kwargs: dict[str, Any], seed: int = 0, n_envs: int = 1, stats_path: str = ""
) -> VecEnv:
    """The env as the zoo's ``enjoy`` builds it. It is normalized if ``stats_path`` holds saved statistics."""
    from rl_zoo3.utils import create_test_env

    has_statistics = bool(stats_path) and Path(stats_path, _STATISTICS_NAME).is_file()
    # The zoo deletes entries from the recipe, and does not accept None for them.
    config = {key: deepcopy(value) for key, value in recipe.items() if value is not None}
    config |= {"normalize": has_statistics, "normalize_kwargs": {}}
    with redirect_stdout(io.StringIO()):
        return create_test_env(env_id, n_envs, stats_path, seed, None, False, config, env_kwargs, DummyVecEnv)


@dataclass
class ZooRunDirectory:
    """
    :param path: The run directory
    :param settings_path: Its subdirectory with the settings, which is named after the env
    :param arguments: The command line
    :param config: The recipe, with the command line's overrides
    """

    path: Path
    settings_path: Path
    arguments: dict[str, Any]
    config: Recipe

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """None if ``path`` is not a run directory."""
        path = path.resolve()
        for arguments in sorted(path.glob("*/args.yml")):
            if (config := arguments.with_name("config.yml")).is_file():
                return cls(path, arguments.parent, _read_yaml(arguments), _read_yaml(config))
        return None

    @classmethod
    def find_for_model(cls, model_path: Path) -> Self | None:
        """The directory of the run that saved ``model_path``. None for a model that was only copied into one."""
        directory = cls.find(model_path.parent)
        own_model_path = None if directory is None else directory.find_model_path()
        if own_model_path is None:
            return None
        # SB3 saves the nanosecond at which `learn` started, and a run directory holds one `learn` call.
        start_times = {
            read_saved_attributes(path, allow_foreign=True).get("start_time")
            for path in {own_model_path, model_path.resolve()}
        }
        return directory if len(start_times) == 1 else None

    @property
    def env_id(self) -> str:
        return str(self.arguments["env"])

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return self.arguments.get("env_kwargs") or self.config.get("env_kwargs") or {}

    @property
    def final_model_path(self) -> Path:
        return self.path / f"{self.settings_path.name}.zip"

    @property
    def best_model_path(self) -> Path:
        return self.path / "best_model.zip"

    @property
    def statistics_path(self) -> Path:
        """The ``VecNormalize`` that ``make_env`` applies, if the file exists."""
        return self.settings_path / _STATISTICS_NAME

    def find_model_path(self) -> Path | None:
        """The final model, or else the checkpoint, or else the best model."""
        candidates = (self.final_model_path, self.path / CHECKPOINT_NAME, self.best_model_path)
        return next(filter(Path.is_file, candidates), None)

    def make_env(self, seed: int, n_envs: int = 1, env_kwargs: dict[str, Any] | None = None) -> VecEnv:
        """The env as the zoo's ``enjoy`` builds it, but with the rewards of training."""
        from rl_zoo3.utils import get_saved_hyperparams

        register_envs(self.arguments.get("gym_packages") or ())
        env_kwargs = self.env_kwargs | (env_kwargs or {})
        env = make_recipe_env(self.env_id, self.config, env_kwargs, seed, n_envs, str(self.settings_path))
        if (normalizer := unwrap_vec_normalize(env)) is not None:
            config, _ = get_saved_hyperparams(str(self.settings_path), norm_reward=True)
            normalizer.norm_reward = config.get("normalize_kwargs", {}).get("norm_reward", True)
        return env

    def read_episodes(self) -> pd.DataFrame:
        """Each training episode's ``score``, and the run's ``steps`` and ``seconds`` at its end."""
        if (self.path / EPISODE_LOG_NAME).is_file():
            return read_episode_log(self.path / EPISODE_LOG_NAME)
        return self._estimate_episodes()

    def read_evaluations(self) -> pd.DataFrame:
        """The ``steps`` and the mean ``score`` of each of the zoo's evaluations."""
        if not (path := self.path / "evaluations.npz").is_file():
            return pd.DataFrame(columns=["steps", "score"])
        with np.load(path) as arrays:
            return pd.DataFrame({"steps": arrays["timesteps"], "score": arrays["results"].mean(1)})

    def _estimate_episodes(self) -> pd.DataFrame:
        """From the monitor files, for a run without an episode log."""
        logs = [pd.read_csv(file, skiprows=1, dtype={"r": float}) for file in get_monitor_files(str(self.path))]
        # The envs step together, so one env's count gives the total.
        scale = len(logs) / self._get_frame_skip()
        curves = [
            pd.DataFrame({"steps": log["l"].cumsum() * scale, "seconds": log["t"], "score": log["r"]}) for log in logs
        ]
        episodes = pd.concat(curves or [pd.DataFrame(columns=EPISODE_COLUMNS)]).astype(float).dropna()
        if (model_path := self.find_model_path()) is not None:
            attributes = read_saved_attributes(model_path, allow_foreign=True)
            start_step = attributes["_num_timesteps_at_start"]
            step_count = attributes["num_timesteps"] - start_step
            if model_path == self.final_model_path and episodes["steps"].max() > step_count:
                episodes["steps"] *= step_count / episodes["steps"].max()  # The frames of resets are not steps.
            episodes["steps"] += start_step
            if (resumed := self._find_resumed_directory(start_step, attributes["start_time"])) is not None:
                earlier_episodes = resumed.read_episodes_until(start_step)
                episodes["seconds"] += get_duration(earlier_episodes)
                episodes = pd.concat([earlier_episodes, episodes])
        return episodes.sort_values("steps", ignore_index=True, kind="stable")

    def read_episodes_until(self, step: int) -> pd.DataFrame:
        episodes = self.read_episodes()
        return episodes[episodes["steps"] <= step]

    def _find_resumed_directory(self, start_step: int, start_time: int) -> Self | None:
        """The directory of the model given to ``-i``, if that path still holds the model that this run began with."""
        if not self.arguments.get("trained_agent"):
            return None
        # Relative to the log directory, which may have been moved since.
        log_directory = Path(self.arguments["log_folder"], self.arguments["algo"])
        model_path = self.path.parent / os.path.relpath(self.arguments["trained_agent"], log_directory)
        if not model_path.is_file():
            return None
        attributes = read_saved_attributes(model_path, allow_foreign=True)
        is_same_model = attributes["num_timesteps"] == start_step and attributes["start_time"] < start_time
        return self.find_for_model(model_path) if is_same_model else None

    def _get_frame_skip(self) -> int:
        for name, kwargs in list_env_wrappers(self.config):
            if str(name).endswith(("AtariPreprocessing", "AtariWrapper")):
                return kwargs.get("frame_skip") or _ATARI_FRAME_SKIP
        return 1
