"""What ``load`` decides from a model's saved attributes, before SB3 builds the model."""

import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any

from stable_baselines3.common.save_util import json_to_data

from sb3_dueling.files import File
from sb3_dueling.normalization import Normalization
from sb3_dueling.serialization.archive import check_bytecode_version, verify_checksums

# It is rebuilt from `learning_rate`.
_DERIVED_NAME = "lr_schedule"
_DECAY_LENGTHS = ("exploration_fraction", "exploration_steps")


def check_overrides(
    model_class: type, attributes: Mapping[str, Any], custom_objects: Mapping[str, Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the attributes that the caller of ``load`` replaces, or raise ``TypeError`` for an unknown name."""
    known_names = {*attributes, *inspect.signature(model_class).parameters, *dir(model_class)}
    if unknown_names := kwargs.keys() - known_names:
        raise TypeError(f"load() got unknown options: {', '.join(sorted(unknown_names))}.")
    # SB3 applies `custom_objects` only to attributes that the file has.
    return {name: value for name, value in custom_objects.items() if name in attributes} | dict(kwargs)


def check_archive(file: File, attributes: Mapping[str, Any], overrides: Collection[str]) -> None:
    if "n_quantiles" in attributes or ("sb3_dueling_format" not in attributes and "exploration_rate" not in attributes):
        raise ValueError(f"{file} was not saved by DQN or DuelingDoubleDQN.")
    verify_checksums(file)
    check_bytecode_version(file, {name: attributes[name] for name in attributes.keys() - {_DERIVED_NAME, *overrides}})


def get_unpickling_replacements(overrides: Mapping[str, Any], kwargs: Collection[str]) -> dict[str, Any]:
    """SB3's ``custom_objects``. A replaced attribute is not unpickled, since it may hold another Python's bytecode."""
    # SB3 compares the keyword `policy_kwargs` with the saved value.
    names = overrides.keys() - ({"policy_kwargs"} & {*kwargs})
    return {_DERIVED_NAME: None} | {name: overrides[name] for name in names}


def read_normalization(attributes: Mapping[str, Any]) -> Normalization | None:
    return json_to_data(json.dumps({"normalization": attributes.get("normalization")}))["normalization"]


def derive_overrides(attributes: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that follow from the saved ones and from those that the caller replaces."""
    version = attributes.get("sb3_dueling_format")
    derived: dict[str, Any] = {"sb3_dueling_format": version}
    if version == 1:
        derived["use_action_masks"] = False
    # Setting one length of epsilon's decay replaces the other.
    for name, other_name in (_DECAY_LENGTHS, _DECAY_LENGTHS[::-1]):
        if overrides.get(name) is not None:
            derived[other_name] = None
    names = ("exploration_initial_eps", *_DECAY_LENGTHS)
    if any(overrides.get(name) not in (None, attributes.get(name)) for name in names):
        derived["_restarts_exploration"] = True
    return {name: value for name, value in derived.items() if name not in overrides}
