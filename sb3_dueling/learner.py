"""One update of Dueling Double DQN, in three stages. They use only torch, and never read a value on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from stable_baselines3.dqn.policies import QNetwork

from sb3_dueling.kernels.scope import FORWARD_SCOPE, create_scope
from sb3_dueling.losses import (
    compute_advantage_variance,
    compute_histogram_loss,
    compute_illegal_action_loss,
    compute_td_loss,
    compute_td_targets,
    gather_action_values,
)
from sb3_dueling.networks.q_network import DuelingQNetwork, get_value_scale, unwrap_network
from sb3_dueling.optimizer import step_optimizer
from sb3_dueling.replay.batch import Batch


class UpdateSettings(NamedTuple):
    double_q: bool
    loss: str
    max_grad_norm: float
    uses_bf16: bool


class GradientResult(NamedTuple):
    """``q_values`` and ``td_errors`` are in units of the value scale, and ``norm`` is before clipping."""

    gradients: list[th.Tensor | None]
    norm: th.Tensor
    loss: th.Tensor
    q_values: th.Tensor
    td_errors: th.Tensor


@dataclass
class Learner:
    """
    :param parameters: The tensors of ``q_net`` that stand for the optimizer's parameters, in its order
    :param totals: Accumulates the loss and the gradient norm until they are logged
    :param uses_training_mode: Whether ``q_net`` may have layers such as batch norm or dropout
    """

    q_net: QNetwork
    q_net_target: QNetwork
    optimizer: th.optim.Optimizer
    parameters: list[th.Tensor]
    settings: UpdateSettings
    totals: th.Tensor
    uses_training_mode: bool

    @th.no_grad()
    def compute_targets(self, batch: Batch) -> th.Tensor:
        """``y = returns + discounts * Q_target(s', argmax_a Q_online(s', a))``"""
        self.q_net.set_training_mode(False)
        with FORWARD_SCOPE.set(create_scope(self.settings.uses_bf16)):
            target_q_values = self.q_net_target(batch.next_observations)
            selector_q_values = self.q_net(batch.next_observations) if self.settings.double_q else target_q_values
        return compute_td_targets(
            batch.returns, batch.discounts, selector_q_values, target_q_values, batch.next_action_masks
        )

    @th.enable_grad()
    def compute_gradients(self, batch: Batch, targets: th.Tensor, penalty: th.Tensor | None) -> GradientResult:
        """``penalty`` is the weight of the advantages' variance in the loss, or None to leave that term out."""
        self.q_net.set_training_mode(self.uses_training_mode)
        with FORWARD_SCOPE.set(create_scope(self.settings.uses_bf16, batch.image_shift)):
            loss, q_values, td_errors = self._compute_td_loss(batch, targets)
        # Importance weights shrink the TD loss, so the other terms shrink with it.
        mean_weight = 1 if batch.weights is None else batch.weights.mean()
        if penalty is not None:
            loss = loss + mean_weight * penalty * compute_advantage_variance(q_values, batch.action_masks)
        if batch.action_masks is not None:
            loss = loss + mean_weight * compute_illegal_action_loss(q_values, batch.action_masks)

        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        gradients = [parameter.grad for parameter in self.parameters]
        norm = th.nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None])
        return GradientResult(gradients, norm, loss.detach(), q_values.detach(), td_errors)

    def _compute_td_loss(self, batch: Batch, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """The loss, the Q-values and the TD errors, in units of the value scale."""
        value_scale, network = get_value_scale(self.q_net), unwrap_network(self.q_net)
        targets = targets if value_scale is None else targets / value_scale
        if isinstance(network, DuelingQNetwork) and network.histogram is not None:
            logits = network.compute_head_outputs(batch.observations)
            q_values = network.histogram(logits)
            loss = compute_histogram_loss(logits, batch.actions, targets, network.histogram.edges, batch.weights)
            return loss, q_values, gather_action_values(q_values.detach(), batch.actions) - targets
        q_values = self.q_net(batch.observations)
        q_values = q_values if value_scale is None else q_values / value_scale
        loss, td_errors = compute_td_loss(q_values, batch.actions, targets, self.settings.loss, batch.weights)
        return loss, q_values, td_errors

    @th.no_grad()
    def apply_gradients(self, result: GradientResult) -> None:
        step_optimizer(self.optimizer, result.gradients, result.norm, self.settings.max_grad_norm)
        self.totals += th.stack([result.loss, result.norm])
