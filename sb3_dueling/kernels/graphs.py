"""Runs a function of tensors as a CUDA graph, or on the CPU as a recording of its operators."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

import numpy as np
import torch as th

from sb3_dueling.kernels.recording import OperatorRecorder

type Array = np.ndarray | th.Tensor
GRAPH_DEVICE_TYPES = ("cpu", "cuda")
# Eager calls create optimizer state and library handles, and spare a shape that is seen once the cost of a capture.
_WARM_UP_CALL_COUNT = 3
_MAX_GRAPH_COUNT = 4
_ALIGNMENT_BYTES = 256


def move_to_device(array: Array, device: th.device) -> th.Tensor:
    # Torch takes neither read-only arrays nor flipped ones.
    if isinstance(array, np.ndarray) and (not array.flags.writeable or min(array.strides, default=0) < 0):
        array = array.copy()
    return th.as_tensor(array, device=device)


def _view_on_host(array: Array) -> Array:
    return array.numpy() if isinstance(array, th.Tensor) and array.is_cpu else array


class _StaticInputs:
    """A graph's inputs, at fixed addresses. Those from the host cross to a GPU in one copy, through pinned memory."""

    def __init__(self, arrays: Sequence[Array], device: th.device) -> None:
        sizes = [array.nbytes if isinstance(array, np.ndarray) else 0 for array in arrays]
        *offsets, total_size = accumulate((size + -size % _ALIGNMENT_BYTES for size in sizes), initial=0)
        self._copy_event = th.cuda.Event() if device.type == "cuda" else None
        self._host_memory = th.empty(total_size, dtype=th.uint8, pin_memory=device.type == "cuda")
        self._device_memory = self._host_memory.to(device)
        self._destinations: list[Array] = []
        self.tensors: list[th.Tensor] = []
        for array, offset, size in zip(arrays, offsets, sizes, strict=True):
            if isinstance(array, np.ndarray):
                dtype = th.from_numpy(np.empty(0, array.dtype)).dtype
                host_view, device_view = (
                    memory[offset : offset + size].view(dtype).view(array.shape)
                    for memory in (self._host_memory, self._device_memory)
                )
                self._destinations.append(host_view.numpy())
                self.tensors.append(device_view)
            else:
                self.tensors.append(th.empty_like(array))
                self._destinations.append(self.tensors[-1])

    def load(self, arrays: Sequence[Array]) -> None:
        if self._copy_event is not None:
            self._copy_event.synchronize()  # The previous copy may still be reading the pinned memory.
        for destination, array in zip(self._destinations, arrays, strict=True):
            destination[...] = array  # type: ignore[assignment]
        if self._copy_event is not None:
            self._device_memory.copy_(self._host_memory, non_blocking=True)
            self._copy_event.record(th.cuda.current_stream(self._device_memory.device))


class _Graph[Result]:
    """Construction captures ``function`` and has the effect of one call."""

    def __init__(self, function: Callable[..., Result], arrays: Sequence[Array], device: th.device) -> None:
        self.inputs = _StaticInputs(arrays, device)
        self.inputs.load(arrays)
        self.replay: Callable[[], None]
        self.is_replayable = True
        if device.type == "cuda":
            graph = th.cuda.CUDAGraph()
            with (
                th.cuda.device(device),
                th.cuda.graph(graph, stream=th.cuda.Stream(device), capture_error_mode="thread_local"),
            ):
                self.result = function(*self.inputs.tensors)
            self.replay = graph.replay
            self.replay()
        else:
            with OperatorRecorder() as recorder:
                self.result = function(*self.inputs.tensors)
            self.replay, self.is_replayable = recorder.replay, not recorder.host_reads


class GraphCache:
    """Graphs for the few input shapes that recur. The owner discards the cache when what they captured changes."""

    def __init__(self, device: th.device) -> None:
        self._device, self._device_type = device, device.type
        self._graphs: dict[Hashable, _Graph] = {}
        self._call_counts: dict[Hashable, int] = {}

    def run[Result](self, function: Callable[..., Result], arrays: Sequence[Array], key: Hashable = None) -> Result:
        """
        Return ``function(*arrays)``, with the arrays as tensors on the device. The next call may overwrite the result.

        :param key: Differs between calls whose ``function`` differs
        """
        if th.is_autocast_enabled(self._device_type):
            return self._run_eagerly(function, arrays)  # A graph would keep the cast weights of its capture.
        arrays = [array if type(array) is np.ndarray else _view_on_host(array) for array in arrays]
        key = key, *[(array.shape, array.dtype) for array in arrays]
        graph = self._graphs.get(key)
        if graph is not None and graph.is_replayable:
            graph.inputs.load(arrays)
            graph.replay()
            return graph.result
        self._call_counts[key] = self._call_counts.get(key, 0) + 1
        if graph is not None or self._call_counts[key] <= _WARM_UP_CALL_COUNT:
            return self._run_eagerly(function, arrays)
        if len(self._graphs) == _MAX_GRAPH_COUNT:
            del self._graphs[next(iter(self._graphs))]
        self._call_counts.clear()
        # Inference tensors could not be written to outside inference mode.
        is_grad_enabled = th.is_grad_enabled()
        with th.inference_mode(False), th.set_grad_enabled(is_grad_enabled):
            graph = self._graphs[key] = _Graph(function, arrays, self._device)
        return graph.result

    def _run_eagerly[Result](self, function: Callable[..., Result], arrays: Sequence[Array]) -> Result:
        return function(*[move_to_device(array, self._device) for array in arrays])
