"""Captures the stages once and replays them: as a CUDA graph, or on the CPU as a recording of their operators."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_dueling.execution.eager import EagerExecutor, Update
from sb3_dueling.kernels.graphs import GraphCache
from sb3_dueling.learner import GradientResult, Learner
from sb3_dueling.metrics import UpdateMetrics
from sb3_dueling.optimizer import is_plain_fused_adam
from sb3_dueling.replay.batch import Batch
from sb3_dueling.trees import get_leaves, map_leaves

_ADAM_FLAGS = ("amsgrad", "maximize", "decoupled_weight_decay")


@contextmanager
def _use_tensor_learning_rates(optimizer: th.optim.Optimizer, learning_rates: th.Tensor) -> Iterator[None]:
    """A float would be frozen in the graph. Outside the capture, the groups keep what SB3 and users put there."""
    is_capturing = learning_rates.is_cuda and th.cuda.is_current_stream_capturing()
    originals = [{name: group[name] for name in ("lr", "capturable")} for group in optimizer.param_groups]
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
        group.update(lr=learning_rate, capturable=is_capturing)
    try:
        yield
    finally:
        for group, original in zip(optimizer.param_groups, originals, strict=True):
            group.update(original)


def _summarize_optimizer(optimizer: th.optim.Optimizer) -> Hashable:
    """What a captured step depends on, besides the parameters and the learning rates."""
    settings = [
        (*group["betas"], group["eps"], group["weight_decay"], *map(group.get, _ADAM_FLAGS))
        for group in optimizer.param_groups
    ]
    return *settings, *[tensor.data_ptr() for state in optimizer.state.values() for tensor in state.values()]


class GraphExecutor(EagerExecutor):
    """The step of an optimizer other than plain fused Adam runs eagerly, after the graph."""

    name = "graph"

    def __init__(self, learner: Learner, metrics: UpdateMetrics) -> None:
        super().__init__(learner, metrics)
        self._graphs = GraphCache(self.device)

    def submit(self, update: Update) -> None:
        optimizer, batch = self.learner.optimizer, update.batch._replace(indices=None)
        scalars = [update.penalty or 0, *[group["lr"] for group in optimizer.param_groups]]
        arrays = [leaf for field in batch if field is not None for leaf in get_leaves(field)]
        includes_step, has_penalty = is_plain_fused_adam(optimizer), update.penalty is not None
        key = has_penalty, includes_step and _summarize_optimizer(optimizer), *[field is None for field in batch]

        function = partial(self._run_on_static_inputs, batch, has_penalty, includes_step)
        result = self._graphs.run(function, [np.array(scalars, np.float32), *arrays], key)
        if not includes_step:
            self.learner.apply_gradients(result)
        self._write_priorities(update, result.td_errors)
        self._count_update(result)

    def _write_priorities(self, update: Update, td_errors: th.Tensor) -> None:
        update.write_priorities(td_errors)

    def _run_on_static_inputs(
        self, template: Batch, has_penalty: bool, includes_step: bool, scalars: th.Tensor, *tensors: th.Tensor
    ) -> GradientResult:
        remaining_tensors = iter(tensors)
        fields: list[Any] = [
            None if field is None else map_leaves(lambda _: next(remaining_tensors), field) for field in template
        ]
        batch, penalty = Batch._make(fields), scalars[0] if has_penalty else None
        if not includes_step:
            return self.learner.compute_gradients(batch, self.learner.compute_targets(batch), penalty)
        with _use_tensor_learning_rates(self.learner.optimizer, scalars[1:]):
            return self._run_stages(batch, penalty)


class AsynchronousGraphExecutor(GraphExecutor):
    """Reads each update's TD errors during the next one, so that priorities never make the host wait for the GPU."""

    name = "asynchronous graph"
    _pending: tuple[Update, th.Tensor, th.cuda.Event] | None = None

    def _write_priorities(self, update: Update, td_errors: th.Tensor) -> None:
        self.flush()
        if update.batch.indices is not None:
            self._pending = update, td_errors.to("cpu", non_blocking=True), th.cuda.Event()
            self._pending[2].record(th.cuda.current_stream(self.device))

    def flush(self) -> None:
        if self._pending is not None:
            (update, td_errors, event), self._pending = self._pending, None
            event.synchronize()
            update.write_priorities(td_errors)
