"""Greedy actions for NumPy observations."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import QNetwork

from sb3_dueling.action_selection import select_greedy_actions
from sb3_dueling.kernels.graphs import GRAPH_DEVICE_TYPES, GraphCache, move_to_device
from sb3_dueling.kernels.sparse_images import MIN_SPARSE_IMAGE_COUNT
from sb3_dueling.networks.inspection import NetworkGuard, has_large_convolutions
from sb3_dueling.trees import get_leaves

# A graph keeps its intermediate tensors allocated, and saves nothing on a batch this large.
_MAX_GRAPH_ROW_COUNT = 1024


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """For one image, moving each layer's data between cores takes longer than a second core saves."""
    thread_count = th.get_num_threads()
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(thread_count)


def _compute_actions(network: QNetwork, keys: Sequence[str] | None, *tensors: th.Tensor) -> th.Tensor:
    """``tensors`` are the observation's leaves, and then the action masks if there are any."""
    observation = tensors[0] if keys is None else dict(zip(keys, tensors, strict=False))
    with th.no_grad():
        return select_greedy_actions(network(observation), *tensors[1 if keys is None else len(keys) :])


class GreedyActor:
    """Replays the forward pass as a graph where that is safe and faster. A copy of the actor starts empty."""

    def __init__(self) -> None:
        self._network: QNetwork | None = None
        self._graphs: GraphCache | None = None
        self._indices: th.Tensor | None = None
        # A graph has one set of inputs and outputs for all threads.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def _inspect_network(self, network: QNetwork) -> None:
        self._network, self._device = network, network.device
        self._is_cpu, self._first_action = self._device.type == "cpu", np.array(network.action_space.start, np.int64)
        self._guard = NetworkGuard([network], tracks_gradients=False)
        # Sparse convolutions have shapes that depend on the data.
        self._is_sparse = self._is_cpu and has_large_convolutions(network)
        self._max_row_count = MIN_SPARSE_IMAGE_COUNT - 1 if self._is_sparse else _MAX_GRAPH_ROW_COUNT
        is_capturable = self._guard.custom_code is None and self._device.type in GRAPH_DEVICE_TYPES
        self._graphs = GraphCache(self._device) if is_capturable else None

    def select_actions(
        self, network: QNetwork, observations: Any, action_masks: np.ndarray | None, allows_cuda_graphs: bool
    ) -> np.ndarray:
        """The best legal action for each row of ``observations``."""
        keys = tuple(observations) if isinstance(observations, dict) else None
        arrays = get_leaves(observations)
        if action_masks is not None:
            arrays.append(action_masks)
        with self._lock:
            if network is not self._network or not self._guard.is_current():
                self._inspect_network(network)
            function = partial(_compute_actions, network, keys)
            if self._graphs and (self._is_cpu or allows_cuda_graphs) and 0 < len(arrays[0]) <= self._max_row_count:
                if not (self._is_sparse and th.get_num_threads() > 1):
                    return self._read_actions(self._graphs.run(function, arrays, keys))
                with _use_one_thread():
                    return self._read_actions(self._graphs.run(function, arrays, keys))
        return function(*[move_to_device(array, self._device) for array in arrays]).cpu().numpy() + self._first_action

    def _read_actions(self, indices: th.Tensor) -> np.ndarray:
        # A graph returns the same tensor each time, and on the CPU one view of it serves every call.
        if indices is not self._indices or not self._is_cpu:
            self._indices, self._indices_view = indices, indices.cpu().numpy()
        return self._indices_view + self._first_action
