"""Attributes V and the advantage to the features of an observation, by ablation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.envs.action_masks import MASK_KEY
from sb3_dueling.networks import split_values
from sb3_dueling.trees import map_leaves

# Each feature costs a forward pass of every step, so a larger array counts as one feature.
_MAX_LEAF_SIZE = 512
_BATCH_SIZE = 512


class Feature(NamedTuple):
    """
    :param key: Its entry of a Dict observation, or None
    :param column: Its index in the flattened entry, or None for the whole entry
    :param is_categorical: Whether its values have no order
    """

    name: str
    key: str | None
    column: int | None
    is_categorical: bool = False

    def select(self, observations: Any) -> np.ndarray:
        """A view of this feature in a contiguous batch of observations."""
        leaf = observations if self.key is None else observations[self.key]
        return leaf if self.column is None else leaf.reshape(len(leaf), -1)[:, self.column]


class Steps(NamedTuple):
    """
    :param observations: A batch, as the network receives it
    :param q_values: ``-inf`` for an illegal action
    :param action_indices: The column of the action taken
    """

    observations: Any
    q_values: np.ndarray
    action_indices: np.ndarray


class Attribution(NamedTuple):
    """Arrays of shape ``(steps, features)``: the output minus the output with that feature at its baseline."""

    value: np.ndarray
    advantage: np.ndarray


def list_features(space: spaces.Space) -> list[Feature]:
    """Empty for an observation that is one image or one large array."""
    leaves: dict[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    features = []
    for key, leaf in leaves.items():
        name, shape = "obs" if key is None else key, leaf.shape or ()
        if key == MASK_KEY:
            continue
        if is_image_space(leaf) or math.prod(shape) > _MAX_LEAF_SIZE:
            features += [] if key is None else [Feature(name, key, None)]
            continue
        is_categorical = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        for column, index in enumerate(np.ndindex(shape)):
            features.append(
                Feature(f"{name}{list(index)}" if math.prod(shape) > 1 else name, key, column, is_categorical)
            )
    return features


def compute_baseline(feature: Feature, observations: Any) -> np.ndarray:
    """The feature's median, or its most frequent category. Either is a value that it has had."""
    values = feature.select(observations)
    return stats.mode(values).mode if feature.is_categorical else np.sort(values, axis=0)[(len(values) - 1) // 2]


def _compute_outputs(model: DuelingDoubleDQN, observations: Any, steps: Steps) -> np.ndarray:
    """V, and the taken action's margin over the mean. The actions and their masks are always those of ``steps``."""
    batches = [
        model.predict_values(map_leaves(lambda leaf, start=start: leaf[start : start + _BATCH_SIZE], observations)).q
        for start in range(0, len(steps.q_values), _BATCH_SIZE)
    ]
    is_legal = steps.q_values > -np.inf
    q_values = np.where(is_legal, np.concatenate(batches), -np.inf).astype(float)
    value, _ = split_values(model.q_net, th.from_numpy(q_values))
    margins = q_values[np.arange(len(q_values)), steps.action_indices] - q_values.mean(1, where=is_legal)
    return np.stack([value[:, 0].numpy(), margins])


def attribute_features(
    model: DuelingDoubleDQN, steps: Steps, features: Sequence[Feature], baselines: Sequence[np.ndarray]
) -> Attribution:
    """It takes no gradient, so it also serves one-hot encoded observations."""
    outputs = _compute_outputs(model, steps.observations, steps)
    ablated = map_leaves(np.copy, steps.observations)
    differences = np.zeros((*outputs.shape, len(features)))
    for index, (feature, baseline) in enumerate(zip(features, baselines, strict=True)):
        values = feature.select(steps.observations)
        if (values != baseline).any():
            feature.select(ablated)[:] = baseline
            differences[..., index] = outputs - _compute_outputs(model, ablated, steps)
            feature.select(ablated)[:] = values
    return Attribution(*differences)
