"""Adds ``dueling_ddqn`` to the zoo, and leaves its other algorithms as they are."""

import importlib
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.zoo import search_space
from sb3_dueling.zoo.recipes import ALGORITHM_NAME

if TYPE_CHECKING:
    from rl_zoo3.exp_manager import ExperimentManager


def _add_algorithm(utils: ModuleType) -> None:
    utils.ALGOS[ALGORITHM_NAME] = DuelingDoubleDQN


def _add_search_space(hyperparams_opt: ModuleType) -> None:
    hyperparams_opt.HYPERPARAMS_SAMPLER[ALGORITHM_NAME] = search_space.sample_hyperparameters
    hyperparams_opt.HYPERPARAMS_CONVERTER[ALGORITHM_NAME] = search_space.convert_trial_parameters


def _override_method(manager_class: type, override: Callable[..., Any]) -> None:
    # In place rather than in a subclass, because a script may have imported the class before calling `register`.
    original = getattr(manager_class, override.__name__)

    @wraps(original)
    def dispatch(manager: ExperimentManager, *args: Any, **kwargs: Any) -> Any:
        if manager.algo == ALGORITHM_NAME:
            return override(manager, original, *args, **kwargs)
        return original(manager, *args, **kwargs)

    setattr(manager_class, override.__name__, dispatch)


def _extend_manager(exp_manager: ModuleType) -> None:
    # It imports pandas, which programs that never use the zoo should not wait for.
    from sb3_dueling.zoo import experiment

    manager_class = exp_manager.ExperimentManager
    if not getattr(manager_class, "has_sb3_dueling_overrides", False):
        manager_class.has_sb3_dueling_overrides = True
        for override in experiment.OVERRIDES:
            _override_method(manager_class, override)


_EXTENSIONS = {
    "rl_zoo3.utils": _add_algorithm,
    "rl_zoo3.hyperparams_opt": _add_search_space,
    "rl_zoo3.exp_manager": _extend_manager,
}


def register_with(zoo_module: ModuleType) -> None:
    """Called by the startup hook as each of the zoo's modules finishes loading."""
    _EXTENSIONS[zoo_module.__name__](zoo_module)


def register() -> None:
    """Register with the zoo explicitly, for installs that read no ``.pth`` file. It is idempotent."""
    for name in _EXTENSIONS:
        register_with(importlib.import_module(name))
