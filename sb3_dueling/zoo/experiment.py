"""
What the zoo's ``ExperimentManager`` does differently for ``dueling_ddqn``.

Each function in ``OVERRIDES`` replaces the method of the same name, and receives the zoo's method as ``original``.
"""

import json
import sys
from collections import OrderedDict
from collections.abc import Callable
from copy import copy, deepcopy
from pathlib import Path
from pprint import pprint
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from stable_baselines3.common import callbacks
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_dueling.checkpoints import RollingCheckpoint
from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.serialization.archive import read_saved_attributes
from sb3_dueling.serialization.loading import read_normalization
from sb3_dueling.zoo import recipes
from sb3_dueling.zoo.batched_env import use_batched_env
from sb3_dueling.zoo.episode_log import EpisodeLogger
from sb3_dueling.zoo.evaluation import EpisodeQuota, choose_env_count
from sb3_dueling.zoo.recipes import Recipe
from sb3_dueling.zoo.run_directory import ZooRunDirectory

if TYPE_CHECKING:
    from rl_zoo3.exp_manager import ExperimentManager

# A replay buffer fits one n_envs only, and a changed exploration setting would start a new epsilon schedule.
_RESUMED_SETTINGS = ("n_envs", "exploration_initial_eps", "exploration_final_eps", *recipes.EXPLORATION_LENGTH_KEYS)
# Their envs are known to allow any number of instances in a process.
_BUILTIN_ENV_PACKAGES = ("gymnasium.", "ale_py.")
_DEFAULT_EVAL_FREQ = 25_000


# The recipe to use, and its copy for config.yml
type _RecipeReader = Callable[[ExperimentManager], tuple[Recipe, Recipe]]


def _has_option(shortest_prefix: str) -> bool:
    """An option that is given its default value shows only on the command line, possibly abbreviated."""
    return any(argument.startswith(shortest_prefix) for argument in sys.argv)


def read_hyperparameters(manager: ExperimentManager, original: _RecipeReader) -> tuple[Recipe, Recipe]:
    recipe, saved_recipe = _read_recipe(manager, original)
    if manager.continue_training and not recipe.get("normalize"):
        normalization = read_normalization(read_saved_attributes(manager.trained_agent))
        if normalization is not None:
            recipe["normalize"], saved_recipe["normalize"] = dict(normalization.options), dict(normalization.options)
    batched = recipe.pop("batched", False)
    if batched not in (True, False):
        raise ValueError(f"batched must be True or False, got {batched!r}.")
    vars(manager)["batched_recipe"] = saved_recipe if batched else None
    eval_freq = recipe.pop("eval_freq", manager.eval_freq)
    if type(eval_freq) is not int:
        raise ValueError(f"eval_freq must be an integer, got {eval_freq!r}.")
    if manager.eval_freq == _DEFAULT_EVAL_FREQ and not _has_option("--eval-f"):
        manager.eval_freq = eval_freq
    return recipe, saved_recipe


def _read_recipe(manager: ExperimentManager, original: _RecipeReader) -> tuple[Recipe, Recipe]:
    manager.custom_hyperparams = recipes.complete_overrides(manager.custom_hyperparams or {})
    has_default_config = Path(manager.config) == recipes.get_zoo_recipe_path(manager.algo)
    if has_default_config and not Path(manager.config).is_file():
        manager.config = str(recipes.get_bundled_recipe_path())
    elif manager.config in ("papers", "gpu"):
        manager.config = str(recipes.get_bundled_recipe_path(manager.config))

    if manager.continue_training and has_default_config and not manager.trial_id:
        directory = ZooRunDirectory.find_for_model(Path(manager.trained_agent))
        if directory is not None and directory.env_id == manager.env_name.gym_id:
            return _read_resumed_recipe(manager, directory)
        attributes = read_saved_attributes(manager.trained_agent)
        settings = json_to_data(json.dumps({name: attributes[name] for name in _RESUMED_SETTINGS}))
        manager.custom_hyperparams = settings | manager.custom_hyperparams
    return original(manager)


def _read_resumed_recipe(manager: ExperimentManager, directory: ZooRunDirectory) -> tuple[Recipe, Recipe]:
    """The recipe that the run was started with, ``-params`` and ``--env-kwargs`` included, under this command's."""
    print(f"Loading hyperparameters from: {directory.settings_path / 'config.yml'}")
    recipe = directory.config | ({"env_kwargs": directory.env_kwargs} if directory.env_kwargs else {})
    recipe |= (manager.custom_hyperparams or {}) | ({"env_kwargs": manager.env_kwargs} if manager.env_kwargs else {})
    saved_recipe = OrderedDict(sorted(deepcopy(recipe).items()))
    pprint(saved_recipe)
    return recipe, saved_recipe


def _load_pretrained_agent(
    manager: ExperimentManager, original: object, hyperparams: Recipe, env: VecEnv
) -> DuelingDoubleDQN:
    """The zoo would also load any ``replay_buffer.pkl`` beside the model. ``learn`` takes only one saved with it."""
    return DuelingDoubleDQN.load(
        manager.trained_agent,
        env,
        manager.device,
        seed=manager.seed,
        tensorboard_log=manager.tensorboard_log,
        verbose=manager.verbose,
        **{name: value for name, value in hyperparams.items() if name not in ("policy", "policy_kwargs")},
    )


def _preprocess_action_noise(
    manager: ExperimentManager, original: Callable[..., Recipe], hyperparams: Recipe, saved: Recipe, env: VecEnv
) -> Recipe:
    """The zoo's only step that sees both the recipe and the env. SB3 rejects ``MlpPolicy`` for Dict observations."""
    if hyperparams.get("policy") == "MlpPolicy":
        is_bundled = Path(manager.config) == recipes.get_bundled_recipe_path()
        is_default = is_bundled and not manager.continue_training and "policy" not in (manager.custom_hyperparams or {})
        if isinstance(env.observation_space, spaces.Dict):
            hyperparams["policy"] = saved["policy"] = "MultiInputPolicy"
        elif is_default and len(env.observation_space.shape or ()) == 3:
            hyperparams["policy"] = saved["policy"] = "CnnPolicy"
    return original(manager, hyperparams, saved, env)


def create_envs(
    manager: ExperimentManager,
    original: Callable[..., VecEnv],
    n_envs: int,
    eval_env: bool = False,
    no_log: bool = False,
) -> VecEnv:
    # A copy, because the trials of -optimize share the manager between threads.
    manager = copy(manager)
    # The zoo would load the statistics in the directory of -i, which may be another model's. `load` restores them.
    manager.trained_agent = ""
    if eval_env:
        # The zoo gives a recipe's env_kwargs to the training env only.
        manager.eval_env_kwargs = manager.eval_env_kwargs or manager.env_kwargs
        if _can_evaluate_side_by_side(manager):
            n_envs = choose_env_count(manager.n_eval_episodes)
            wrap_env, quota = manager.env_wrapper or (lambda env: env), manager.n_eval_episodes // n_envs
            manager.env_wrapper = lambda env: EpisodeQuota(wrap_env(env), quota)
    elif (recipe := vars(manager).get("batched_recipe")) is not None:
        try:
            use_batched_env(manager, recipe, n_envs, None if no_log else manager.save_path)
        except ValueError as error:
            # In a recipe, the key is an optimization, and must not reject the options that the user adds.
            if "batched" in (manager.custom_hyperparams or {}):
                raise
            print(f"Using the standard Atari wrappers: {error}")
    return original(manager, n_envs, eval_env, no_log)


def _can_evaluate_side_by_side(manager: ExperimentManager) -> bool:
    is_explicit = manager.n_eval_envs != 1 or _has_option("--n-eval-")
    is_builtin = manager.entry_point(manager.env_name.gym_id).startswith(_BUILTIN_ENV_PACKAGES)
    return (
        not is_explicit
        and manager.n_eval_episodes > 1
        and (is_builtin or manager.n_envs > 1)
        # A subprocess costs hundreds of megabytes, and a VecEnv wrapper may depend on the number of envs.
        and manager.vec_env_class is DummyVecEnv
        and manager.vec_env_wrapper is None
    )


class _ProgressBar(callbacks.ProgressBarCallback):
    """Closes, and so restores the terminal's cursor, also when a signal or an error ends ``learn``."""

    model: DuelingDoubleDQN

    def _on_training_start(self) -> None:
        # Rich redraws on a thread that holds the GIL, by default ten times a second.
        step_count = self.locals["total_timesteps"] - self.num_timesteps
        self.pbar = callbacks.tqdm(total=step_count, options={"refresh_per_second": 2})
        self.model.learn_scope.callback(self.pbar.close)


def learn(
    manager: ExperimentManager, original: Callable[[ExperimentManager, DuelingDoubleDQN], None], model: DuelingDoubleDQN
) -> None:
    earlier_episodes = None
    if manager.continue_training:
        if (directory := ZooRunDirectory.find_for_model(Path(manager.trained_agent))) is not None:
            earlier_episodes = directory.read_episodes_until(model.num_timesteps)
        if model.remaining_timesteps and getattr(manager.args, "n_timesteps", 1) <= 0:
            manager.n_timesteps = model.remaining_timesteps
            print(f"Resuming at timestep {model.num_timesteps:,}; {manager.n_timesteps:,} timesteps remain.")
    manager.callbacks += [
        EpisodeLogger(Path(manager.save_path), earlier_episodes),
        RollingCheckpoint(manager.save_path),
    ]
    # With -P, the zoo has added a bar itself.
    if manager.verbose > 0 and sys.stdout.isatty() and not manager.show_progress:
        manager.callbacks.append(_ProgressBar())
    original(manager, model)


OVERRIDES: tuple[Callable[..., Any], ...] = (
    read_hyperparameters,
    _preprocess_action_noise,
    _load_pretrained_agent,
    create_envs,
    learn,
)
