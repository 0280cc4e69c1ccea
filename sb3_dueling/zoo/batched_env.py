"""The recipe key ``batched``: the training env of an Atari recipe as ``make_atari(..., batched=True)``."""

from typing import TYPE_CHECKING, Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_dueling.envs.atari import AtariPreprocessing, make_atari
from sb3_dueling.zoo.recipes import Recipe, list_env_wrappers

if TYPE_CHECKING:
    from rl_zoo3.exp_manager import ExperimentManager


def _get_preprocessing_kwargs(recipe: Recipe) -> dict[str, Any]:
    from rl_zoo3.utils import get_class_by_name

    match list_env_wrappers(recipe):
        case [(name, kwargs)] if (get_class_by_name(name) if isinstance(name, str) else name) is AtariPreprocessing:
            return kwargs
    raise ValueError("batched=True requires sb3_dueling.AtariPreprocessing as the only env_wrapper.")


def use_batched_env(manager: ExperimentManager, recipe: Recipe, n_envs: int, monitor_directory: str | None) -> None:
    """
    Make ``manager.create_envs`` put its ``VecEnv`` wrappers on batched emulators.

    :raises ValueError: If they would differ from the recipe's standard env, which evaluation uses
    """
    wrapper_kwargs = _get_preprocessing_kwargs(recipe)
    if manager.monitor_kwargs or manager.vec_env_class is not DummyVecEnv:
        raise ValueError("batched=True does not support monitor_kwargs or --vec-env.")
    if "max_episode_steps" in manager.env_kwargs and not wrapper_kwargs.get("limit_agent_steps"):
        raise ValueError("batched=True supports max_episode_steps only with the wrapper's limit_agent_steps=True.")
    # The emulator threads stack frames fastest, but the zoo applies these two beneath the stack.
    stacks_natively = manager.vec_env_wrapper is None and not manager.normalize
    thread_count = getattr(manager.args, "num_threads", -1)
    env = make_atari(
        manager.env_name.gym_id,
        n_envs,
        manager.seed,
        (manager.frame_stack or 1) if stacks_natively else 1,
        batched=True,
        monitor_dir=monitor_directory,
        env_kwargs=manager.env_kwargs,
        wrapper_kwargs=wrapper_kwargs,
        thread_count=thread_count if thread_count > 0 else None,
    )

    def get_env(env_functions: object) -> VecEnv:
        return env

    manager.vec_env_class = get_env  # type: ignore[assignment]
    if stacks_natively:
        manager.frame_stack = None
