"""What the learner trains on."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs


class Batch(NamedTuple):
    """
    Transitions, one a row. Each tensor is on the CPU or on the model's device; the executor moves it.

    :param observations: In the observation space's dtypes, unless ``VecNormalize`` changed them
    :param actions: int64, counted from 0
    :param returns: float32 rewards, or n-step returns
    :param discounts: float32 gamma to the power of each return's length, or 0 after termination
    :param next_observations: The observations that the returns are bootstrapped from
    :param weights: float32 importance weights, or None with uniform sampling
    :param action_masks: bool legal actions of ``observations``, or None without masks
    :param next_action_masks: The same for ``next_observations``
    :param image_shift: The int64 rows and columns by which the images of ``observations`` were shifted, or None
    :param indices: The transitions' indices for ``update_priorities``, or None with uniform sampling
    """

    observations: PyTorchObs
    actions: th.Tensor
    returns: th.Tensor
    discounts: th.Tensor
    next_observations: PyTorchObs
    weights: th.Tensor | None = None
    action_masks: th.Tensor | None = None
    next_action_masks: th.Tensor | None = None
    image_shift: th.Tensor | None = None
    indices: np.ndarray | None = None
