"""Reads the learner's results on the host, to log them."""

import math

import torch as th
from stable_baselines3.common.logger import Logger
from torch import nn

from sb3_dueling.learner import GradientResult
from sb3_dueling.networks.q_network import get_value_scale, split_values

# On a small network the diagnostics cost as much as an update, and on a GPU any read waits for the device.
_READ_INTERVAL = 64


class UpdateMetrics:
    def __init__(self, network: nn.Module, device: th.device) -> None:
        #: The sums of the losses and of the gradient norms since the last read
        self.totals = th.zeros(2, device=device)
        self._network = network
        self.update_count = self._unread_count = self._count_since_diagnostics = 0
        self._latest_result: GradientResult | None = None

    def count_update(self, result: GradientResult) -> None:
        self._latest_result = result._replace(gradients=[])
        self.update_count += 1
        self._unread_count += 1
        self._count_since_diagnostics += 1

    def record(self, logger: Logger, force: bool) -> None:
        """Record the ``train/`` keys if that is free, due or forced. Raise if a gradient was not finite."""
        if self._unread_count and (force or self.totals.is_cpu or self._unread_count >= _READ_INTERVAL):
            self._record_loss(logger)
        is_missing = force and self._count_since_diagnostics and "train/q_mean" not in logger.name_to_value
        if is_missing or self._count_since_diagnostics >= _READ_INTERVAL:
            self._record_diagnostics(logger)

    def _record_loss(self, logger: Logger) -> None:
        (loss_sum, norm_sum), update_count = self.totals.tolist(), self._unread_count
        self.totals.zero_()
        self._unread_count = 0
        if not math.isfinite(norm_sum):
            raise ValueError(
                "The gradient is not finite, so training stopped without applying it. "
                "Lower learning_rate, or check the rewards and observations for extreme values."
            )
        logger.record("train/loss", loss_sum / update_count)

    def _record_diagnostics(self, logger: Logger) -> None:
        result, self._count_since_diagnostics = self._latest_result, 0
        assert result is not None
        value_scale = get_value_scale(self._network)
        scale = 1.0 if value_scale is None else value_scale.item()
        q_values = result.q_values.cpu() * scale
        best_values = q_values.topk(min(2, q_values.shape[1])).values
        gaps = best_values[:, 0] - best_values[:, -1]
        # A custom network may mask actions with -inf.
        logger.record("train/q_mean", q_values[q_values.isfinite()].mean().item())
        logger.record("train/action_gap", gaps[gaps.isfinite()].mean().item())
        logger.record("train/value_mean", split_values(self._network, q_values)[0].mean().item())
        logger.record("train/td_error", result.td_errors.cpu().abs().mean().item() * scale)
        logger.record("train/grad_norm", result.norm.item())
