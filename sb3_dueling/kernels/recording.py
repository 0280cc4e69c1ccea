"""Records the operators that a function runs on the CPU, to replay them into the same tensors as a CUDA graph does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_dueling.kernels.numpy_operators import TRANSLATORS, Call

_NUMPY_DTYPES = (th.float32, th.float64, th.int64, th.uint8, th.bool)
# They read only the shape and the dtype of their input.
_SHAPE_READERS = (th.ops.aten.ones_like.default, th.ops.aten.zeros_like.default, th.ops.aten.new_zeros.default)
# From this size torch splits an operator between threads. NumPy would pull the data of every core into one cache.
_MIN_PARALLEL_SIZE = 2**15
_PARALLEL_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    th.ops.aten.mm.default: th.mm,
    th.ops.aten.addmm.default: th.addmm,
    th.ops.aten.add.Tensor: th.add,
    th.ops.aten.sum.dim_IntList: th.sum,
    th.ops.aten.relu.default: partial(th.clamp, min=0),
    th.ops.aten.threshold_backward.default: lambda *args, out: th.ops.aten.threshold_backward(*args, grad_input=out),
}


def _map_tensors(function: Callable[[th.Tensor], Any], value: Any) -> Any:
    if isinstance(value, th.Tensor):
        return function(value)
    return [_map_tensors(function, item) for item in value] if isinstance(value, list | tuple) else value


def _list_tensors(value: Any) -> list[th.Tensor]:
    tensors: list[th.Tensor] = []
    _map_tensors(tensors.append, value)
    return tensors


class _Record(NamedTuple):
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any


def _get_addresses(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _list_tensors(value)}


def _remove_constants(records: list[_Record]) -> list[_Record]:
    """Drop the operators whose result is the same in every replay, and is never modified in place."""
    modified = _get_addresses([record.args for record in records if record.operator._schema.is_mutable])
    constants: set[int] = set()
    variable_records = []
    for record in records:
        operator, outputs = record.operator, _get_addresses(record.result)
        has_constant_inputs = (
            operator in _SHAPE_READERS or _get_addresses([record.args, *record.kwargs.values()]) <= constants
        )
        is_pure = not operator._schema.is_mutable and th.Tag.nondeterministic_seeded not in operator.tags
        if has_constant_inputs and is_pure and modified.isdisjoint(outputs):
            constants |= outputs
        else:
            variable_records.append(record)
    return variable_records


def _translate_call(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Call]:
    outputs = _list_tensors(result)
    if operator in _PARALLEL_FUNCTIONS and th.get_num_threads() > 1:
        is_batch = result.ndim == 0 or len(result) > 1 or operator is th.ops.aten.sum.dim_IntList
        if is_batch and any(tensor.numel() > _MIN_PARALLEL_SIZE for tensor in _list_tensors([args, result])):
            return [partial(_PARALLEL_FUNCTIONS[operator], *args, **kwargs, out=result)]
    if operator in TRANSLATORS and all(tensor.dtype in _NUMPY_DTYPES for tensor in _list_tensors([args, result])):
        calls = TRANSLATORS[operator](*_map_tensors(th.Tensor.numpy, [result, *args]), **kwargs)
        if calls is not None:
            return calls
    call = partial(operator, *args, **kwargs)
    if operator._schema.is_mutable:
        return [call]
    if isinstance(result, th.Tensor):
        return [lambda: result.copy_(call())]
    return [lambda: [output.copy_(value) for output, value in zip(outputs, _list_tensors(call()), strict=True)]]


class OperatorRecorder(TorchDispatchMode):
    """
    Inside ``with``, operators run as usual and are recorded. ``replay`` then repeats them without Python or autograd.

    Python numbers, branches, shapes and addresses are fixed at their recorded values.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: list[_Record] = []
        self._calls: list[Call] = []
        #: Operators that read a tensor's value on the host. A recording that has any cannot be replayed.
        self.host_reads: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if th.Tag.data_dependent_output in operator.tags or th.Tag.dynamic_output_shape in operator.tags:
            self.host_reads.append(str(operator))
        elif operator.namespace != "profiler" and not self._is_view(operator, args, result):
            # Detached aliases keep the memory alive and are unaffected by later changes of shape.
            recorded_args, recorded_result = _map_tensors(th.Tensor.detach, [args, result])
            self._records.append(_Record(operator, recorded_args, kwargs, recorded_result))
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._calls = [call for record in _remove_constants(self._records) for call in _translate_call(*record)]

    @staticmethod
    def _is_view(operator: Any, args: Any, result: Any) -> bool:
        if operator._schema.is_mutable:
            return th.Tag.inplace_view in operator.tags
        return _get_addresses(result) <= _get_addresses(args)

    @np.errstate(all="ignore")
    def replay(self) -> None:
        for call in self._calls:
            call()
