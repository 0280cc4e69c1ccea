"""Writes a run's settings to TensorBoard's HParams tab."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.logger import HParam, Logger, TensorBoardOutputFormat

from sb3_dueling.config import PARAMETER_NAMES
from sb3_dueling.progress import format_train_freq

_METRIC_NAMES = ("rollout/ep_rew_mean", "eval/mean_reward", "train/loss")


def write_hyperparameters(logger: Logger, attributes: Mapping[str, Any]) -> None:
    """``attributes`` is the model's ``__dict__``."""
    writers = [writer for writer in logger.output_formats if isinstance(writer, TensorBoardOutputFormat)]
    if not writers:
        return
    settings = {name: attributes[name] for name in (*PARAMETER_NAMES, "n_envs", "seed")}
    settings |= {f"policy_kwargs/{name}": value for name, value in attributes["policy_kwargs"].items()}
    settings |= {"policy": attributes["policy_class"], "train_freq": format_train_freq(attributes["train_freq"])}
    values = {
        name: value if isinstance(value, bool | int | float | str) else getattr(value, "__name__", str(value))
        for name, value in settings.items()
    }
    for writer in writers:
        writer.write({"hparams": HParam(values, dict.fromkeys(_METRIC_NAMES, 0.0))}, {"hparams": ()})
