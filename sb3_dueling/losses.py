"""The update rule, as pure functions of tensors with one row per transition. Autograd differentiates them."""

import math
from functools import partial

import torch as th
from torch.nn import functional as F

from sb3_dueling.action_selection import select_greedy_actions

LOSS_FUNCTIONS = {"huber": partial(F.smooth_l1_loss, reduction="none"), "mse": partial(F.mse_loss, reduction="none")}
# In units of the value scale
ILLEGAL_ACTION_MARGIN = 1.0
# The standard deviation of a target's Gaussian, in bins
_TARGET_DEVIATION = 0.75


def gather_action_values(q_values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    return q_values.gather(1, actions[:, None]).view(-1)


def compute_td_targets(
    returns: th.Tensor,
    discounts: th.Tensor,
    selector_q_values: th.Tensor,
    target_q_values: th.Tensor,
    action_masks: th.Tensor | None = None,
) -> th.Tensor:
    """
    ``returns + discounts * target_q_values[argmax selector_q_values]``.

    In Double DQN the selector is the online network; in DQN it is the target network.

    :param returns: Rewards, or n-step returns
    :param discounts: Gamma to the power of each return's length, or 0 after termination
    :param selector_q_values: The next states' Q-values that select the action
    :param target_q_values: The next states' Q-values that evaluate it
    :param action_masks: The next states' legal actions
    """
    next_values = gather_action_values(target_q_values, select_greedy_actions(selector_q_values, action_masks))
    # A custom network may value every action of a terminal state at -inf.
    return th.where(discounts > 0, returns + discounts * next_values, returns)


def compute_td_loss(
    q_values: th.Tensor, actions: th.Tensor, targets: th.Tensor, loss: str, weights: th.Tensor | None = None
) -> tuple[th.Tensor, th.Tensor]:
    """The mean Huber or squared error, with each transition scaled by its importance weight; and the TD errors."""
    values = gather_action_values(q_values, actions)
    # Exploration may take an action that a custom network masks with -inf. There is nothing to learn from it.
    values = th.where(values == -math.inf, targets, values)
    return _average_losses(LOSS_FUNCTIONS[loss](values, targets), weights), values.detach() - targets


def compute_histogram_loss(
    logits: th.Tensor, actions: th.Tensor, targets: th.Tensor, edges: th.Tensor, weights: th.Tensor | None = None
) -> th.Tensor:
    """
    HL-Gauss: the mean cross-entropy of each action's histogram against a Gaussian around its target.

    :param logits: Of shape ``(row, action, bin)``
    :param edges: Of the equal bins. Targets are clipped to them.
    """
    distances = edges - targets.clamp(edges[0], edges[-1])[:, None]
    cumulative = th.erf(distances / (math.sqrt(2) * _TARGET_DEVIATION * (edges[1] - edges[0])))
    probabilities = cumulative.diff() / (cumulative[:, -1:] - cumulative[:, :1])
    action_logits = logits.gather(1, actions[:, None, None].expand(-1, 1, logits.shape[2]))[:, 0]
    return _average_losses(-(probabilities * action_logits.log_softmax(1)).sum(1), weights)


def _average_losses(losses: th.Tensor, weights: th.Tensor | None) -> th.Tensor:
    return (losses if weights is None else losses * weights).mean()


def _find_legal_actions(q_values: th.Tensor, action_masks: th.Tensor | None) -> th.Tensor:
    """A custom network may mask further actions with -inf."""
    is_finite = q_values > -math.inf
    return is_finite if action_masks is None else action_masks & is_finite


def compute_advantage_variance(q_values: th.Tensor, action_masks: th.Tensor | None = None) -> th.Tensor:
    """
    The variance of Q over the legal actions, averaged over the batch.

    Penalizing it makes V absorb the noise in a return, rather than the action that preceded the return.
    """
    is_legal = _find_legal_actions(q_values, action_masks)
    legal_counts = is_legal.sum(1, keepdim=True)
    means = th.where(is_legal, q_values, 0).sum(1, keepdim=True) / legal_counts
    return (th.where(is_legal, q_values - means, 0).square().sum(1, keepdim=True) / legal_counts).mean()


def compute_illegal_action_loss(q_values: th.Tensor, action_masks: th.Tensor) -> th.Tensor:
    """A squared hinge that keeps illegal actions a margin below every legal one, for acting without masks."""
    is_legal = _find_legal_actions(q_values, action_masks)
    lowest_values = th.where(is_legal, q_values.detach(), math.inf).amin(1, keepdim=True)
    excess = th.where(action_masks, 0, q_values - (lowest_values - ILLEGAL_ACTION_MARGIN)).relu()
    return (excess * excess).mean()
