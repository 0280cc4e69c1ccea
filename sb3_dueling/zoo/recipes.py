"""Finds and combines recipes: the hyperparameters of one algorithm on one env, in the zoo's format."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from sb3_dueling.envs.inspection import is_atari_id

type Recipe = dict[str, Any]

ALGORITHM_NAME = "dueling_ddqn"
#: Two ways to give the length of epsilon's decay, of which a model accepts one
EXPLORATION_LENGTH_KEYS = ("exploration_fraction", "exploration_steps")


def _find_recipe_directory(package: str) -> Path:
    """``hyperparams`` is inside an installed package, and beside the package in a git clone."""
    root = Path(str(files(package)))
    return root / "hyperparams" if (root / "hyperparams").is_dir() else root.parent / "hyperparams"


def get_bundled_recipe_path(name: str = ALGORITHM_NAME) -> Path:
    return _find_recipe_directory("sb3_dueling") / f"{name}.yml"


def get_zoo_recipe_path(algorithm: str) -> Path:
    """The file that the zoo reads when it is given no ``-conf``."""
    return _find_recipe_directory("rl_zoo3") / f"{algorithm}.yml"


def read_recipes(algorithm: str) -> dict[str, Recipe]:
    path = get_bundled_recipe_path() if algorithm == ALGORITHM_NAME else get_zoo_recipe_path(algorithm)
    # The zoo's own loader, so that a recipe means the same here and there.
    return yaml.safe_load(path.read_bytes())


def select_recipe(recipes: dict[str, Recipe], env_id: str) -> Recipe:
    return recipes.get(env_id) or recipes.get("atari" if is_atari_id(env_id) else "default", {})


def list_env_wrappers(recipe: Recipe) -> list[tuple[str | type, dict[str, Any]]]:
    """Each wrapper's class or dotted name, and its arguments."""
    entries = recipe.get("env_wrapper") or []
    return [
        next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        for entry in (entries if isinstance(entries, list) else [entries])
    ]


def complete_overrides(overrides: Recipe) -> Recipe:
    """``n_steps`` and ``gamma`` unset their initial values, and each of ``EXPLORATION_LENGTH_KEYS`` the other."""
    overrides = {f"initial_{key}": None for key in ("n_steps", "gamma") if key in overrides} | overrides
    if any(overrides.get(key) is not None for key in EXPLORATION_LENGTH_KEYS):
        return dict.fromkeys(EXPLORATION_LENGTH_KEYS) | overrides
    return overrides
