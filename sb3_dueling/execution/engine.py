"""Keeps an executor that matches the model, which users may change between any two updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.dqn.policies import QNetwork

from sb3_dueling.execution.eager import EagerExecutor
from sb3_dueling.execution.selection import ScheduleSettings, select_executor
from sb3_dueling.learner import Learner, UpdateSettings
from sb3_dueling.metrics import UpdateMetrics
from sb3_dueling.networks.inspection import NetworkGuard
from sb3_dueling.networks.q_network import get_device
from sb3_dueling.optimizer import disable_unsupported_fusion, get_parameters


def _raise_malloc_thresholds() -> None:
    """
    Stop glibc from returning an update's temporaries to the system, only to fault them in again.

    It raises its thresholds to fit the largest block, up to 32 MiB, that the program has freed.
    """
    np.empty(31 * 2**20, np.uint8)


class Engine:
    """Holds the threads, graphs and metrics of training. A copy of it starts empty."""

    def __init__(self) -> None:
        self.is_learning, self._thread_count = False, 0
        #: The executor and the precision, and why a faster executor was not chosen
        self.description = ""
        self._executor: EagerExecutor | None = None
        self._metrics: UpdateMetrics | None = None
        self._key: tuple[Any, ...] = ()
        self._guard: NetworkGuard

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get_executor(
        self,
        q_net: QNetwork,
        q_net_target: QNetwork,
        optimizer: th.optim.Optimizer,
        settings: UpdateSettings,
        schedule: ScheduleSettings,
    ) -> EagerExecutor:
        schedule = schedule if self.is_learning else schedule._replace(overlap=False)
        parameters = get_parameters(optimizer)
        key = q_net, q_net_target, optimizer, settings, schedule, self._thread_count, *map(id, parameters)
        if self._executor is not None and key == self._key and self._guard.is_current():
            return self._executor
        self.flush()
        self._release_executor()
        if self._metrics is None or self._key[0] is not q_net or self._metrics.totals.device != get_device(q_net):
            self._metrics = UpdateMetrics(q_net, get_device(q_net))
        self._key, self._guard = key, NetworkGuard([q_net, q_net_target], tracks_gradients=True)
        custom_code = self._guard.custom_code
        disable_unsupported_fusion(optimizer)
        learner = Learner(q_net, q_net_target, optimizer, parameters, settings, self._metrics.totals, bool(custom_code))
        executor_class, reason = select_executor(q_net, custom_code, schedule)
        self._executor = executor_class(learner, self._metrics)
        self.description = f"executor {executor_class.name}, precision {'bf16' if settings.uses_bf16 else 'fp32'}"
        self.description += f" (no faster executor: {reason})" if reason else ""
        return self._executor

    @contextmanager
    def allow_overlap(self) -> Iterator[None]:
        """The scope of one ``learn`` call, in which an update may still be running when ``train`` returns."""
        _raise_malloc_thresholds()
        self.is_learning, self._thread_count = True, th.get_num_threads()
        try:
            yield
            self.flush()
        finally:
            self.is_learning = False
            self._release_executor()

    def flush(self) -> None:
        if self._executor is not None:
            self._executor.flush()

    def record_metrics(self, logger: Logger, force: bool) -> None:
        if self._metrics is not None:
            self._metrics.record(logger, force)

    def _release_executor(self) -> None:
        if self._executor is not None:
            self._executor.release()
