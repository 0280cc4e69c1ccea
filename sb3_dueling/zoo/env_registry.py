"""Makes Gymnasium know the envs that the zoo's scripts know."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path


def add_working_directory_to_path() -> None:
    """``python -m rl_zoo3.train`` imports modules from the working directory, and a console script does not."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def split_env_id(env_id: str) -> tuple[list[str], str]:
    """Split Gymnasium's ``module:Id`` into the modules to import, of which there are zero or one, and the id."""
    module, _, name = env_id.rpartition(":")
    return [module] if module else [], name


def register_envs(gym_packages: Iterable[str] = ()) -> None:
    """Register the zoo's envs, then those of ``gym_packages``."""
    add_working_directory_to_path()
    for module in ("rl_zoo3.import_envs", *gym_packages):
        importlib.import_module(module)
