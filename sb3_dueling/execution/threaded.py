"""Computes and applies each gradient on a second thread while the first steps the envs and prepares the next batch."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch as th

from sb3_dueling.execution.eager import EagerExecutor, Update
from sb3_dueling.kernels.scope import FORWARD_SCOPE, ForwardScope
from sb3_dueling.learner import GradientResult, Learner
from sb3_dueling.metrics import UpdateMetrics
from sb3_dueling.networks import DuelingQNetwork

# The worker needs the interpreter lock between any two operators, and by default would wait for a whole env step.
_SWITCH_INTERVAL_SECONDS = 5e-5


def _limit_threads(thread_count: int) -> None:
    th.get_num_threads()  # Torch sets a thread's count on first use, which would undo the next line.
    th.set_num_threads(thread_count)


def _copy_tensors(pairs: list[tuple[th.Tensor, th.Tensor]]) -> None:
    for destination, source in pairs:
        destination.copy_(source)


class ThreadedExecutor(EagerExecutor):
    """
    Both passes of the online network read a snapshot of it, and the live weights change only inside ``submit`` and
    ``flush``. So timing changes nothing, even if a callback edits the weights. Each thread gets half of torch's
    threads.
    """

    name = "threaded"

    def __init__(self, learner: Learner, metrics: UpdateMetrics) -> None:
        super().__init__(learner, metrics)
        copies: dict[int, Any] = {}
        snapshot = deepcopy(learner.q_net, copies)
        parameters = [copies.get(id(parameter), parameter) for parameter in learner.parameters]
        self._snapshot_learner = replace(learner, q_net=snapshot, parameters=parameters)
        tensors = ([each.detach() for each in (*net.parameters(), *net.buffers())] for net in (snapshot, learner.q_net))
        # Each thread copies one half of the largest tensor.
        *self._copied_pairs, largest_pair = sorted(zip(*tensors, strict=True), key=lambda pair: pair[0].numel())
        first_pair, *self._worker_copied_pairs = zip(*(tensor.chunk(2) for tensor in largest_pair), strict=True)
        self._copied_pairs.append(first_pair)
        self._pending: tuple[Update, Future[GradientResult]] | None = None
        self._step: Future[None] | None = None
        self._resources = ExitStack()

    @cached_property
    def _worker(self) -> ThreadPoolExecutor:
        thread_count = th.get_num_threads()
        self._resources.callback(delattr, self, "_worker")
        self._resources.callback(th.set_num_threads, thread_count)
        self._resources.callback(sys.setswitchinterval, sys.getswitchinterval())
        th.set_num_threads(thread_count - thread_count // 2)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        worker = ThreadPoolExecutor(1, "sb3-dueling", _limit_threads, (max(thread_count // 2, 1),))
        return self._resources.enter_context(worker)

    def submit(self, update: Update) -> None:
        batch, penalty = self._move_inputs(update)
        if self._pending is None:
            self._take_snapshot()
        # No callback runs until this method returns, so the worker may write to the live weights meanwhile.
        self._start_step()
        targets = self._snapshot_learner.compute_targets(batch)
        # This thread has time to spare, and preprocessing would often make the worker wait for the interpreter lock.
        with FORWARD_SCOPE.set(ForwardScope(uses_bf16=False, image_shift=batch.image_shift)):
            if isinstance(self.learner.q_net, DuelingQNetwork):
                self.learner.q_net.preprocess(batch.observations)
            context = copy_context()
        self.flush()
        self._take_snapshot()
        job = partial(self._snapshot_learner.compute_gradients, batch, targets, penalty)
        self._pending = update, self._worker.submit(context.run, job)

    def _take_snapshot(self) -> None:
        worker_copy = self._worker.submit(_copy_tensors, self._worker_copied_pairs)
        _copy_tensors(self._copied_pairs)
        worker_copy.result()

    def _start_step(self) -> None:
        if self._pending is not None and self._step is None:
            gradient_future = self._pending[1]
            self._step = self._worker.submit(lambda: self.learner.apply_gradients(gradient_future.result()))

    def flush(self) -> None:
        self._start_step()
        pending, step, self._pending, self._step = self._pending, self._step, None, None
        if pending is not None and step is not None:
            step.result()
            update, result = pending[0], pending[1].result()
            update.write_priorities(result.td_errors)
            self._count_update(result)

    def release(self) -> None:
        self._pending = self._step = None
        self._resources.close()
