"""Saliency maps of the value and advantage streams (Wang et al. 2016)."""

import numpy as np
import torch as th
from stable_baselines3 import DQN

from sb3_dueling.networks import split_values


def saliency(model: DQN, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    The absolute input gradients of V, and of the best action's advantage, summed over the frames of a stack.

    :param model: A model whose observations are images
    :param images: A batch of observations
    :return: Two arrays of shape ``(batch, height, width)``
    """
    observations = th.as_tensor(model.policy.obs_to_tensor(images)[0]).float().requires_grad_()
    model.policy.set_training_mode(False)
    with th.enable_grad():
        value, advantages = split_values(model.q_net, model.q_net(observations))
        # With max aggregation the best action's advantage is always 0; its margin over the mean is what can vary.
        margin = advantages.amax(1) - advantages.mean(1)
        gradients = [th.autograd.grad(output.sum(), observations, retain_graph=True)[0] for output in (value, margin)]
    value_map, advantage_map = (gradient.abs().sum(1).cpu().numpy() for gradient in gradients)
    return value_map, advantage_map
