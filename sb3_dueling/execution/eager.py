"""Runs the stages in order, as they are written."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_dueling.kernels.graphs import move_to_device
from sb3_dueling.learner import GradientResult, Learner
from sb3_dueling.metrics import UpdateMetrics
from sb3_dueling.networks.q_network import get_device
from sb3_dueling.optimizer import MOMENT_FLUSH_INTERVAL, flush_denormal_moments
from sb3_dueling.replay.batch import Batch
from sb3_dueling.trees import map_leaves


class Update(NamedTuple):
    """
    :param batch: The transitions
    :param penalty: The weight of the advantage penalty, or None
    :param update_priorities: Takes the batch's indices and its TD errors, on the CPU
    """

    batch: Batch
    penalty: float | None
    update_priorities: Callable[[np.ndarray, th.Tensor], None]

    def write_priorities(self, td_errors: th.Tensor) -> None:
        # A diverged update is reported when the metrics are read; until then the priorities must stay finite.
        if self.batch.indices is not None:
            self.update_priorities(self.batch.indices, td_errors.cpu().nan_to_num(0, 0, 0))


class EagerExecutor:
    name = "eager"

    def __init__(self, learner: Learner, metrics: UpdateMetrics) -> None:
        self.learner, self.metrics, self.device = learner, metrics, get_device(learner.q_net)

    def submit(self, update: Update) -> None:
        """Start ``update``. It is complete by the end of the next ``submit`` or ``flush``."""
        result = self._run_stages(*self._move_inputs(update))
        update.write_priorities(result.td_errors)
        self._count_update(result)

    def flush(self) -> None:
        """Complete the update in progress, if there is one."""

    def release(self) -> None:
        """Stop any threads, until the next ``submit``. An update in progress is dropped."""

    def _run_stages(self, batch: Batch, penalty: th.Tensor | None) -> GradientResult:
        result = self.learner.compute_gradients(batch, self.learner.compute_targets(batch), penalty)
        self.learner.apply_gradients(result)
        return result

    def _move_inputs(self, update: Update) -> tuple[Batch, th.Tensor | None]:
        move = partial(move_to_device, device=self.device)
        fields = [None if field is None else map_leaves(move, field) for field in update.batch._replace(indices=None)]
        penalty = None if update.penalty is None else move(np.array(update.penalty, np.float32))
        return Batch._make(fields), penalty

    def _count_update(self, result: GradientResult) -> None:
        self.metrics.count_update(result)
        if self.device.type == "cpu" and self.metrics.update_count % MOMENT_FLUSH_INTERVAL == 0:
            flush_denormal_moments(self.learner.optimizer)
