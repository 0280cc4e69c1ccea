"""From a study's description to its runs."""

import ast
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import yaml

from sb3_dueling.analysis.study.variants import BUILTIN_VARIANTS, apply_overrides
from sb3_dueling.files import atomic_write
from sb3_dueling.zoo.env_registry import register_envs, split_env_id
from sb3_dueling.zoo.recipes import ALGORITHM_NAME, Recipe, read_recipes, select_recipe

JOB_FILE, RESULT_FILE, LOG_FILE, EVALUATIONS_FILE = "job.yml", "result.json", "log.txt", "evaluations.csv"
JOB_FORMAT = 2
# The recipe keys that define the env. Every algorithm takes them from one recipe, so that all solve the same task.
ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "env_kwargs")
_MAX_SEED = 2**31 - 1


def get_env_directory_name(env_id: str) -> str:
    return env_id.replace("/", "-")


@dataclass(frozen=True)
class Job:
    """
    One run, with all that a machine needs to execute it. Two equal jobs have the same settings.

    :param config: The recipe, with the variant's overrides
    :param env_kwargs: Python source of each argument of the env's constructor, which replace those in ``config``
    :param env_definition: What the id is registered as; None in a job that sb3-dueling 0.1.0 wrote
    :param gym_packages: Modules that register envs
    :param working_directory: Where the study was started, for the modules and the env's relative paths
    :param format: 1 if the study uses the recipes of sb3-dueling 0.1.0
    :param n_evaluations: Points of the evaluation curve. Evaluating does not change the run.
    """

    env_id: str
    variant: str
    seed: int
    algo: str
    config: Recipe
    n_episodes: int
    minutes: float | None
    env_kwargs: dict[str, str] = field(default_factory=dict)
    env_definition: str | None = None
    gym_packages: list[str] = field(default_factory=list, compare=False)
    working_directory: str = field(default=".", compare=False)
    format: int = field(default=1, compare=False)
    n_evaluations: int = field(default=1, compare=False)

    @property
    def name(self) -> str:
        """Also its directory, relative to the study's."""
        return f"{get_env_directory_name(self.env_id)}/{self.variant}/seed_{self.seed}"

    @property
    def n_timesteps(self) -> int:
        return int(self.config.get("n_timesteps", 0))

    def get_env_kwargs(self) -> dict[str, Any]:
        evaluated = {name: ast.literal_eval(source) for name, source in self.env_kwargs.items()}
        return evaluated or self.config.get("env_kwargs", {})

    def list_differences(self, other: Job) -> list[str]:
        """The names of the settings in which two jobs differ."""
        names = [entry.name for entry in fields(self) if entry.compare and entry.name != "config"]
        first, second = (job.config | {name: getattr(job, name) for name in names} for job in (self, other))
        return sorted({key for key in first | second if first.get(key, ...) != second.get(key, ...)})

    def write(self, directory: Path) -> None:
        with atomic_write(directory / JOB_FILE) as stream:
            stream.write(yaml.safe_dump(asdict(self)).encode())

    @classmethod
    def read(cls, directory: Path) -> Self:
        try:
            return cls(**yaml.safe_load((directory / JOB_FILE).read_bytes()))
        except (FileNotFoundError, TypeError, yaml.YAMLError) as error:
            raise ValueError(
                f"{directory / JOB_FILE} is missing or corrupt, so the run's settings are unknown. Delete {directory}."
            ) from error


def _describe_env(env_id: str) -> str:
    def get_name(value: object) -> str:
        # A repr can contain an address, which differs between processes.
        return getattr(value, "__qualname__", type(value).__qualname__)

    spec = gym.spec(env_id)
    return json.dumps([spec.entry_point, spec.max_episode_steps, spec.kwargs], default=get_name, skipkeys=True)


def _to_source(name: str, value: object) -> str:
    """A run is another process, and the zoo's ``--env-kwargs`` takes Python source."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"env_kwargs[{name!r}] must be a Python literal, got {value!r}.") from error
    return repr(value)


def _build_config(
    env_id: str, name: str, overrides: Recipe, get_recipes: Callable[[str], dict[str, Recipe]]
) -> tuple[str, Recipe]:
    overrides = dict(overrides)
    algorithm = overrides.pop("algo", ALGORITHM_NAME)
    recipe = select_recipe(get_recipes(ALGORITHM_NAME), env_id)
    if algorithm != ALGORITHM_NAME:
        env_settings = {key: recipe[key] for key in ENV_KEYS if key in recipe}
        return algorithm, apply_overrides(select_recipe(get_recipes(algorithm), env_id) | env_settings, overrides)
    return algorithm, apply_overrides(apply_overrides(recipe, overrides), BUILTIN_VARIANTS.get(name, {}))


def plan_jobs(
    env_ids: Sequence[str],
    variants: Mapping[str, Recipe],
    seeds: Sequence[int],
    n_timesteps: int | None = None,
    n_episodes: int = 20,
    minutes: float | None = None,
    gym_packages: Sequence[str] = (),
    env_kwargs: Mapping[str, Any] | None = None,
    legacy_recipes: dict[str, Recipe] | None = None,
    n_evaluations: int = 1,
) -> list[Job]:
    """
    The parameters are ``run_study``'s, except for these.

    :param variants: Each variant's overrides. A built-in variant's switches are added to them.
    :param legacy_recipes: Replace the bundled recipes, in a study of format 1
    """
    if not env_ids or not seeds or not all(0 <= seed <= _MAX_SEED for seed in seeds):
        raise ValueError(f"A study needs an env, and seeds from 0 to {_MAX_SEED}, got {env_ids} and {seeds}.")
    limits = {"n_timesteps": n_timesteps, "n_episodes": n_episodes, "n_evaluations": n_evaluations, "minutes": minutes}
    for parameter, value in limits.items():
        if value is not None and not value > 0:
            raise ValueError(f"{parameter} must be > 0, got {value}.")
    modules, names = zip(*map(split_env_id, env_ids), strict=True)
    packages = list(dict.fromkeys([*gym_packages, *(module for group in modules for module in group)]))
    register_envs(packages)

    @cache
    def get_recipes(algorithm: str) -> dict[str, Recipe]:
        return legacy_recipes if legacy_recipes and algorithm == ALGORITHM_NAME else read_recipes(algorithm)

    jobs = []
    # Seed by seed, so that a study stopped early is still a fair comparison.
    for seed, env_id, name in product(dict.fromkeys(seeds), dict.fromkeys(names), variants):
        env_definition = _describe_env(env_id)
        algorithm, config = _build_config(env_id, name, variants[name], get_recipes)
        all_env_kwargs = {}
        if env_kwargs:
            all_env_kwargs = config.get("env_kwargs", {}) | dict(env_kwargs) | variants[name].get("env_kwargs", {})
        job = Job(
            env_id,
            name,
            int(seed),
            algorithm,
            config if n_timesteps is None else config | {"n_timesteps": int(n_timesteps)},
            n_episodes,
            minutes,
            env_kwargs={key: _to_source(key, value) for key, value in all_env_kwargs.items()},
            env_definition=env_definition,
            gym_packages=packages,
            working_directory=str(Path.cwd()),
            format=1 if legacy_recipes else JOB_FORMAT,
            n_evaluations=n_evaluations,
        )
        jobs.append(job)
    return jobs
