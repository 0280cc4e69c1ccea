"""Reads a study file: YAML 1.2 that maps each variant's name to its overrides of the recipe."""

import difflib
import inspect
import re
import typing
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from ruamel.yaml.nodes import Node

from sb3_dueling.analysis.study.grid import GridPoint, check_variant_count, expand_grid, list_alternatives
from sb3_dueling.analysis.study.variants import BUILTIN_VARIANTS, apply_overrides
from sb3_dueling.analysis.study.yaml_reader import Types, YamlReader
from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.networks.q_network import NetworkOptions
from sb3_dueling.policies import MlpPolicy
from sb3_dueling.zoo.recipes import ALGORITHM_NAME, Recipe

# A name is also a directory's.
_NAME_PATTERN = re.compile(r"[^\W_][\w.+-]{0,59}")
# File systems allow 255.
_MAX_NAME_BYTES = 240
# The recipe keys that the zoo consumes, or converts before the algorithm receives them
_ZOO_TYPES: dict[str, Types] = {
    "algo": (str,),
    "callback": (str, list, dict, type(None)),
    "env_kwargs": (dict,),
    "env_wrapper": (str, list, dict, type(None)),
    "frame_stack": (int, type(None)),
    "monitor_kwargs": (str, dict),
    "n_envs": (int,),
    "n_timesteps": (int,),
    "normalize": (bool, dict, str),
    "policy": (str,),
    "policy_kwargs": (dict, str),
    "replay_buffer_class": (str, type(None)),
    "replay_buffer_kwargs": (dict, str, type(None)),
    "train_freq": (int, list),
    "vec_env_wrapper": (str, list, dict, type(None)),
}
_SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_SET_BY_STUDY = ("env", "seed", "verbose", "device", "tensorboard_log", "_init_setup_model")


def _get_parameter_types(owner: type) -> dict[str, Types]:
    """The types that each constructor parameter is annotated with, or () where they are not all plain scalars."""
    types = {}
    for name, parameter in inspect.signature(owner, eval_str=True).parameters.items():
        is_union = isinstance(parameter.annotation, typing.Union)  # type: ignore[arg-type]
        members = typing.get_args(parameter.annotation) if is_union else (parameter.annotation,)
        types[name] = members if set(members) <= {bool, int, float, str, type(None)} else ()
    return types


@cache
def _get_policy_types() -> dict[str, Types]:
    return _get_parameter_types(MlpPolicy) | _get_parameter_types(NetworkOptions)


@cache
def _get_override_types(algorithm: type) -> dict[str, Types]:
    types = {name: types for name, types in _get_parameter_types(algorithm).items() if name not in _SET_BY_STUDY}
    types |= {name: (float, str, type(None)) for name in _SCHEDULE_KEYS if name in types}
    if algorithm is DuelingDoubleDQN:
        types["batched"] = (bool,)
    return types | _ZOO_TYPES


def _suggest(name: str, choices: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name[:100].lower(), choices, n=1)
    return f"; did you mean {matches[0]}?" if matches else "."


def _read_grid(reader: YamlReader, node: Node) -> Iterator[tuple[str, Recipe]]:
    """Yield the name's suffix and the overrides of each point of one variant's grid."""
    from rl_zoo3 import ALGOS

    algorithms, entries = ALGOS | {ALGORITHM_NAME: DuelingDoubleDQN}, reader.read_entries(node)
    choices: list[GridPoint | None] = [None]
    if "algo" in entries:
        choices = [*list_alternatives(reader, "algo", entries["algo"].value, (str,))]
    # The algorithm is selected first, since it defines the other entries' types.
    for choice in choices:
        algorithm = ALGORITHM_NAME if choice is None else str(reader.read_value(choice.node, "algo", (str,)))
        if choice is not None and algorithm not in algorithms:
            message = f"the zoo has no algorithm {algorithm!r}{_suggest(algorithm, algorithms)}"
            raise reader.make_error(choice.node, message)
        types = _get_override_types(algorithms[algorithm]) | {"algo": ()}
        for point in expand_grid(reader, node, types, _get_policy_types()):
            overrides = _read_overrides(reader, point.node, algorithm, types)
            if choice is None:
                yield point.suffix, overrides
            else:
                yield choice.suffix + point.suffix, overrides | {"algo": algorithm}


def _read_overrides(reader: YamlReader, node: Node, algorithm: str, types: dict[str, Types]) -> Recipe:
    overrides = {}
    for name, (key_node, value_node) in reader.read_entries(node).items():
        if name not in types:
            raise reader.make_error(key_node, f"{name!r} is not a hyperparameter of {algorithm}{_suggest(name, types)}")
        entry_types = _get_policy_types() if name == "policy_kwargs" else None
        overrides[name] = value = reader.read_value(value_node, name, types[name], entry_types)
        if name in _SCHEDULE_KEYS and isinstance(value, str) and not re.fullmatch(r"[a-z]+_[\d.eE+-]+", value):
            raise reader.make_error(
                value_node, f"{name} must be a number or a schedule such as lin_1e-3, got {value!r}."
            )
    return overrides


def _contradicts_builtin(name: str, overrides: Recipe) -> bool:
    if (algorithm := overrides.get("algo", ALGORITHM_NAME)) != ALGORITHM_NAME:
        return algorithm != name
    switches, policy_kwargs = BUILTIN_VARIANTS[name], overrides.get("policy_kwargs", {})
    if isinstance(policy_kwargs, str):
        changes_head = "dueling" in policy_kwargs
    else:
        changes_head = policy_kwargs | switches["policy_kwargs"] != switches["policy_kwargs"] | policy_kwargs
    return changes_head or overrides.get("double_q", switches["double_q"]) != switches["double_q"]


def read_study_file(path: str | Path) -> dict[str, dict[str, Recipe]]:
    """
    :return: For each name in the file, the overrides of the variants that it expands to. Without a list, that is one
        variant of the same name. The override ``algo`` names another zoo algorithm.
    :raises ValueError: It names the file and, where there is one, the line
    """
    reader = YamlReader(path)
    grids: dict[str, dict[str, Recipe]] = {}
    names_by_directory: dict[str, str] = {}
    for name, (key_node, value_node) in reader.read_entries(reader.root).items():
        if not _NAME_PATTERN.fullmatch(name):
            message = f"the variant {name[:80]!r} names a directory: use up to 60 letters, digits and . + - _ only."
            raise reader.make_error(key_node, message)
        if name in _get_override_types(DuelingDoubleDQN) and not reader.is_mapping(value_node):
            raise reader.make_error(key_node, f"the hyperparameter {name} must be indented under a variant's name.")
        grids[name] = {}
        for suffix, overrides in _read_grid(reader, value_node):
            variant = name + suffix
            if name in BUILTIN_VARIANTS and _contradicts_builtin(name, overrides):
                message = f"{name} is the built-in variant {BUILTIN_VARIANTS[name]}: rename it to change those or algo."
                raise reader.make_error(key_node, message)
            if len(variant.encode()) > _MAX_NAME_BYTES:
                message = f"the grid's name {variant[:80]}... exceeds {_MAX_NAME_BYTES} bytes: use fewer lists."
                raise reader.make_error(key_node, message)
            if (other := names_by_directory.get(variant.casefold())) == variant:
                raise reader.make_error(key_node, f"two variants are named {variant}.")
            if other is not None:
                message = f"{variant} and {other} differ only in case, and could share a directory."
                raise reader.make_error(key_node, message)
            names_by_directory[variant.casefold()] = variant
            check_variant_count(reader, key_node, len(names_by_directory))
            # A variant with the built-in name itself gets its switches when it is planned.
            if suffix and name in BUILTIN_VARIANTS and overrides.get("algo", ALGORITHM_NAME) == ALGORITHM_NAME:
                overrides = apply_overrides(overrides, BUILTIN_VARIANTS[name])
            grids[name][variant] = overrides
    if not grids:
        raise ValueError(f"{path} defines no variant. An example of one is 'one_step: {{n_steps: 1}}'.")
    return grids
