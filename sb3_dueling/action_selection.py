"""Greedy selection, for acting, for the double target and for export."""

import math

import torch as th


def select_greedy_actions(q_values: th.Tensor, action_masks: th.Tensor | None = None) -> th.Tensor:
    """Each row's best legal action, counted from 0."""
    return (q_values if action_masks is None else th.where(action_masks, q_values, -math.inf)).argmax(1)
