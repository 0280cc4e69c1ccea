"""Opens a trained agent together with the env that it was trained in."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_normalize

from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.envs.atari import make_atari
from sb3_dueling.envs.description import describe_env, format_argument_name
from sb3_dueling.envs.inspection import is_atari_id
from sb3_dueling.envs.preparation import prepare_env
from sb3_dueling.files import resolve_load_path
from sb3_dueling.serialization.archive import read_saved_attributes
from sb3_dueling.trees import map_leaves
from sb3_dueling.zoo.env_registry import register_envs, split_env_id
from sb3_dueling.zoo.run_directory import ZooRunDirectory

_WRAPPER_REMEDY = "Register an env that includes them and name it with --env, or pass env= to explain()."


def _get_shapes(owner: DQN | VecEnv) -> tuple[object, gym.Space]:
    return map_leaves(lambda space: space.shape, owner.observation_space), owner.action_space


@dataclass
class TrainedRun:
    """
    :param model: The agent
    :param env_id: Its env, if known
    :param directory: Its zoo run directory, if it has one
    :param env_kwargs: Arguments of the env's constructor, on top of the recorded ones
    :param is_converted: Whether ``model`` was converted from SB3's ``DQN``
    :param model_path: The file that ``model`` was read from
    :param is_env_explicit: Whether the user chose the env, which may then lack wrappers that training had
    :param missing_wrappers: Those that the last env lacked
    """

    model: DuelingDoubleDQN
    env_id: str | None = None
    directory: ZooRunDirectory | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    is_converted: bool = False
    model_path: Path | None = None
    is_env_explicit: bool = False
    missing_wrappers: list[str] = field(default_factory=list)

    def get_env_kwargs(self) -> dict[str, Any]:
        if self.directory is not None:
            return self.directory.env_kwargs | self.env_kwargs
        description = self.model.env_description
        return (
            description["env_kwargs"] if description and description["env_id"] == self.env_id else {}
        ) | self.env_kwargs

    def make_env(self, seed: int, n_envs: int = 1, render: bool = False) -> VecEnv:
        """
        An env like the one in training, with its rewards normalized if they were, and its statistics frozen.

        :param render: Whether to use the render mode ``rgb_array``, where the env has it
        """
        env = self._make_base_env(seed, n_envs, self.get_env_kwargs())
        if render and "rgb_array" in env.get_attr("metadata", 0)[0].get("render_modes", ()):
            env.close()
            env = self._make_base_env(seed, n_envs, self.get_env_kwargs() | {"render_mode": "rgb_array"})
        try:
            self._check_env(env)
        except ValueError:
            env.close()
            raise
        if self.model.normalization is not None:
            env = self.model.normalization.apply(env, training=False)
        return prepare_env(env)

    def use_env(self, env: GymEnv, seed: int) -> VecEnv:
        """The user's env in place of ``make_env``'s. A ``VecNormalize`` that it has keeps its own statistics."""
        if not isinstance(env, gym.Env | VecEnv):
            raise TypeError(f"env must be a gymnasium.Env or a VecEnv, got {type(env).__qualname__}.")
        vec_env = env if isinstance(env, VecEnv) else prepare_env(env)
        description = describe_env(vec_env)
        env_id = description and description["env_id"]
        self.env_id, self.is_env_explicit = env_id if env_id in gym.registry else None, True
        self._check_env(vec_env)
        if self.model.normalization is not None and unwrap_vec_normalize(vec_env) is None:
            vec_env = self.model.normalization.apply(vec_env, training=False)
        vec_env.seed(seed)
        return prepare_env(vec_env)

    def complete_env_description(self) -> None:
        """A model from sb3-dueling 0.1.0 records no env, but its run directory does."""
        if self.model.env_description is None and self.directory is not None:
            # An export does not require the env's package.
            with suppress(ImportError, gym.error.Error), closing(self.directory.make_env(seed=0)) as env:
                self.model.env_description = describe_env(env)

    def _check_env(self, env: VecEnv) -> None:
        recorded, actual = self.model.env_description, describe_env(env)
        if recorded and actual:
            # A registered entry point may apply wrappers itself, and the user may supply arguments that are not JSON.
            present = {*actual["wrappers"], *map(format_argument_name, actual["env_kwargs"])}
            self.missing_wrappers = [name for name in recorded["wrappers"] if name not in present]
        name, missing = self.env_id or "The env", ", ".join(self.missing_wrappers)
        env_shapes, model_shapes = _get_shapes(prepare_env(env)), _get_shapes(self.model)
        if env_shapes != model_shapes:
            hints = [f" Training used {missing}, which this env lacks. {_WRAPPER_REMEDY}"] * bool(missing)
            hints += [
                f" Training had {key}={recorded[key]!r}, and this env has {actual[key]!r}."
                for key in ("env_id", "env_kwargs", "frame_stack", "atari_preprocessing")
                if recorded and actual and recorded[key] != actual[key]
            ]
            raise ValueError(
                f"{name} has observations of shape {env_shapes[0]} and actions {env_shapes[1]}, but the "
                f"model was trained on {model_shapes[0]} and {model_shapes[1]}.{''.join(hints)}"
            )
        if missing and not (self.is_env_explicit or self.directory):
            raise ValueError(
                f"The model was trained on {name} with {missing}, which cannot be rebuilt from a saved model. "
                f"{_WRAPPER_REMEDY} To evaluate without them, pass --env {name}."
            )
        if missing:
            print(f"Warning: the model was trained with {missing}, which this env lacks.", file=sys.stderr)

    def _make_base_env(self, seed: int, n_envs: int, env_kwargs: dict[str, Any]) -> VecEnv:
        if self.env_id is None:
            raise ValueError("The model records no env id: name it with --env, or pass env= to explain().")
        try:
            if self.directory is not None:
                return self.directory.make_env(seed, n_envs, env_kwargs)
            if not self.is_env_explicit and self.env_id not in gym.registry:
                raise ValueError(
                    f"The model was trained on {self.env_id}, which is not registered: name the module that registers "
                    "it with --gym-packages."
                )
            return self._make_described_env(self.env_id, seed, n_envs, env_kwargs)
        except TypeError as error:
            raise ValueError(f"{self.env_id} cannot be created with env_kwargs={env_kwargs}: {error}") from error

    def _make_described_env(self, env_id: str, seed: int, n_envs: int, env_kwargs: dict[str, Any]) -> VecEnv:
        description, shape = self.model.env_description, self.model.observation_space.shape or ()
        if is_atari_id(env_id) and len(shape) == 3:
            wrapper_kwargs = (description and description["atari_preprocessing"]) or {"screen_size": shape[1]}
            return make_atari(env_id, n_envs, seed, shape[0], wrapper_kwargs=wrapper_kwargs, env_kwargs=env_kwargs)
        env = make_vec_env(gym.spec(env_id).make, n_envs, seed, env_kwargs=env_kwargs)
        frame_stack = description["frame_stack"] if description else 1
        return VecFrameStack(env, frame_stack) if frame_stack > 1 else env


def _find_model(path: Path, load_best: bool) -> tuple[Path, ZooRunDirectory | None]:
    if not path.is_dir():
        model_path = Path(str(resolve_load_path(path, ".zip")))
        if not model_path.is_file():
            raise FileNotFoundError(f"{path} does not exist.")
        return model_path, ZooRunDirectory.find_for_model(model_path)
    directory = ZooRunDirectory.find(path)
    if directory is None:
        raise FileNotFoundError(f"{path} is not a zoo run directory, such as logs/dueling_ddqn/CartPole-v1_1.")
    if load_best and not directory.best_model_path.is_file():
        raise FileNotFoundError(f"{path} has no best_model.zip, which the zoo writes at its first evaluation.")
    if (own_model_path := directory.best_model_path if load_best else directory.find_model_path()) is None:
        raise FileNotFoundError(f"{path} contains no saved model.")
    return own_model_path, directory


def open_run(
    source: str | Path | DQN,
    env_id: str | None = None,
    gym_packages: Sequence[str] = (),
    env_kwargs: dict[str, Any] | None = None,
    load_best: bool = False,
) -> TrainedRun:
    """
    :param source: A zoo run directory, a model file or a model, of ``DuelingDoubleDQN`` or of SB3's ``DQN``
    :param env_id: ``Id`` or ``module:Id``; by default the one that the run directory or the model records
    :param gym_packages: Modules to import, which register envs
    :param env_kwargs: Arguments of the env's constructor, on top of the recorded ones
    :param load_best: Whether to open a run directory's ``best_model.zip``
    """
    if not isinstance(source, str | os.PathLike | DQN):
        raise TypeError(
            f"run must be a path, a DuelingDoubleDQN or SB3's DQN, got an object of type {type(source).__qualname__}."
        )
    if load_best and (isinstance(source, DQN) or Path(source).is_file()):
        raise ValueError("load_best requires a zoo run directory, not a model.")
    modules, env_id = ([], None) if env_id is None else split_env_id(env_id)
    register_envs([*gym_packages, *modules])
    model_source, directory = (source, None) if isinstance(source, DQN) else _find_model(Path(source), load_best)
    if directory is not None and env_id not in (None, directory.env_id):
        directory = None

    if isinstance(model_source, DuelingDoubleDQN):
        model, is_converted = model_source, False
    elif isinstance(model_source, Path) and "sb3_dueling_format" in read_saved_attributes(model_source, True):
        model, is_converted = DuelingDoubleDQN.load(model_source, device="cpu"), False
    else:
        model, is_converted = _convert_dqn(model_source, directory), True
    model.record_env_wrappers()
    recorded_env_id = directory.env_id if directory else model.env_description and model.env_description["env_id"]
    return TrainedRun(
        model,
        env_id or recorded_env_id or None,
        directory,
        env_kwargs or {},
        is_converted,
        model_path=model_source if isinstance(model_source, Path) else None,
        is_env_explicit=env_id is not None,
    )


def _convert_dqn(source: Path | DQN, directory: ZooRunDirectory | None) -> DuelingDoubleDQN:
    # A DQN records neither its VecNormalize nor whether its images were transposed, so those are taken from its env.
    if directory is None:
        return DuelingDoubleDQN.from_dqn(source, source.get_env() if isinstance(source, DQN) else None, device="cpu")
    env = directory.make_env(seed=0)
    try:
        model = DuelingDoubleDQN.from_dqn(source, env, device="cpu", buffer_size=1)
        model.record_env_wrappers()
    finally:
        env.close()
    if directory.config.get("normalize") and model.normalization is None:
        raise FileNotFoundError(f"{directory.settings_path} lacks vecnormalize.pkl, which {source} was trained with.")
    return model
