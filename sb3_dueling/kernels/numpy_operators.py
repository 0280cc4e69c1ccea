"""NumPy equivalents of common torch operators. On small arrays a call costs a fraction of torch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from numpy.lib.stride_tricks import sliding_window_view

aten = th.ops.aten
type Call = Callable[[], object]
# Takes the output array and the operator's arguments, as arrays. Returns None for a case that it does not cover.
type Translator = Callable[..., list[Call] | None]
# Up to this many multiplications, NumPy is faster and its BLAS starts no threads to compete with torch's.
_MAX_MULTIPLICATIONS, _MAX_DOT_LENGTH = 2**18, 10_000
_MAX_CONVOLVED_IMAGES = 4


def _convert_scalar(value: Any, dtype: np.dtype) -> np.ndarray:
    """A Python number would be converted on every call."""
    return value if isinstance(value, np.ndarray) else np.array(value, dtype)


def _bind_binary(function: np.ufunc, left: np.ndarray, right: np.ndarray, output: np.ndarray) -> Call:
    # NumPy skips its iterator, which takes most of a small call, if no operand needs broadcasting.
    left, right = (np.broadcast_to(each, output.shape) if each.size == output.size else each for each in (left, right))
    return partial(function, left, right, out=output)


def _translate_unary(function: np.ufunc) -> Translator:
    return lambda output, array: [partial(function, array, output)]


def _translate_binary(function: np.ufunc) -> Translator:
    def translate(output: np.ndarray, left: np.ndarray, right: Any, alpha: float = 1) -> list[Call] | None:
        if alpha != 1 or not isinstance(left, np.ndarray) or left.dtype.kind != "f":
            return None
        return [_bind_binary(function, left, _convert_scalar(right, left.dtype), output)]

    return translate


def _translate_sum_as_product(
    output: np.ndarray, array: np.ndarray, dim: list[int] | None, is_mean: bool
) -> list[Call]:
    """A product with a constant vector takes a third of a reduction's time. Empty for a case that it does not cover."""
    is_small = 0 < array.size <= _MAX_DOT_LENGTH and array.dtype.kind == "f"
    if not (is_small and array.flags.c_contiguous and output.flags.c_contiguous):
        return []
    if not dim:
        matrix = array.reshape(1, -1)
    elif (array.ndim, len(dim)) == (2, 1):
        matrix = array if dim[0] % 2 else array.T
    else:
        return []
    weights = np.full(matrix.shape[1], 1 / matrix.shape[1] if is_mean else 1, array.dtype)
    return [partial(matrix.dot, weights, output.reshape(-1))]


def _translate_reduction(function: np.ufunc, is_mean: bool = False) -> Translator:
    def translate(
        output: np.ndarray, array: np.ndarray, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> list[Call] | None:
        if array.ndim == 0 or array.dtype != output.dtype:
            return None
        if function is np.add and (product := _translate_sum_as_product(output, array, dim, is_mean)):
            return product
        calls: list[Call] = [partial(function.reduce, array, tuple(dim) if dim else None, out=output, keepdims=keepdim)]
        if is_mean:
            calls.append(partial(np.divide, output, _convert_scalar(array.size // output.size, output.dtype), output))
        return calls

    return translate


def _translate_mm(output: np.ndarray, left: np.ndarray, right: np.ndarray) -> list[Call]:
    if left.size * right.shape[1] <= _MAX_MULTIPLICATIONS and output.flags.c_contiguous:
        return [partial(left.dot, right, output)]
    return [partial(th.mm, th.from_numpy(left), th.from_numpy(right), out=th.from_numpy(output))]


def _translate_addmm(output: np.ndarray, bias: np.ndarray, *factors: np.ndarray, **scales: float) -> list[Call] | None:
    return None if scales else [*_translate_mm(output, *factors), _bind_binary(np.add, output, bias, output)]


def _translate_convolution(
    output: np.ndarray, images: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, *geometry: Any
) -> list[Call] | None:
    """Each image's windows become the rows of a matrix. oneDNN would reorder the weights on every call."""
    stride, padding, dilation, is_transposed, _, group_count = geometry
    is_plain = images.ndim == 4 and not (any(padding) or is_transposed) and set(dilation) == {1} == {group_count}
    is_contiguous = all(array.flags.c_contiguous for array in (output, images, weight))
    if not (is_plain and is_contiguous and bias is not None and len(images) <= _MAX_CONVOLVED_IMAGES):
        return None
    windows = sliding_window_view(images, weight.shape[1:], (1, 2, 3))[:, 0, :: stride[0], :: stride[-1]]
    matrices = np.empty(windows.shape, windows.dtype)
    # Copying a window's line as one item is several times faster than copying its numbers.
    line_dtype = np.dtype((np.void, windows.shape[-1] * windows.itemsize))
    calls: list[Call] = [partial(np.copyto, matrices.view(line_dtype), windows.view(line_dtype))]
    for matrix, maps in zip(matrices, output, strict=True):
        calls += _translate_mm(
            maps.reshape(len(maps), -1), weight.reshape(len(maps), -1), matrix.reshape(-1, weight[0].size).T
        )
    return [*calls, partial(np.add, output, bias[:, None, None], output)]


def _translate_gather(output: np.ndarray, array: np.ndarray, dim: int, columns: np.ndarray) -> list[Call] | None:
    if (array.ndim, dim) != (2, 1) or not array.flags.c_contiguous:
        return None
    row_starts, indices = np.arange(len(columns))[:, None] * array.shape[1], np.empty_like(columns)
    return [partial(np.add, row_starts, columns, indices), partial(array.take, indices, None, output)]


def _translate_scatter_add(
    output: np.ndarray, array: np.ndarray, dim: int, columns: np.ndarray, values: np.ndarray
) -> list[Call] | None:
    if (array.ndim, dim, values.shape) != (2, 1, columns.shape):
        return None
    rows = np.arange(len(columns))[:, None]
    return [partial(np.copyto, output, array), partial(np.add.at, output, (rows, columns), values)]


def _translate_huber(
    output: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int = 1, beta: float = 1
) -> list[Call] | None:
    """``slope * (error - slope / 2)``, where ``slope`` is the error clipped to ±1."""
    if (reduction, beta) != (0, 1):
        return None
    errors, slopes = np.empty_like(output), np.empty_like(output)
    return [
        partial(np.subtract, values, targets, errors),
        *_translate_clamp(slopes, errors, -1, 1),
        partial(np.multiply, slopes, _convert_scalar(-0.5, output.dtype), output),
        partial(np.add, output, errors, output),
        partial(np.multiply, output, slopes, output),
    ]


def _translate_huber_backward(
    output: np.ndarray, gradient: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int, beta: float
) -> list[Call] | None:
    if (reduction, beta) != (0, 1):
        return None
    clipping = _translate_clamp(output, output, -1, 1)
    return [partial(np.subtract, values, targets, output), *clipping, partial(np.multiply, output, gradient, output)]


def _translate_mse(
    output: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int = 1
) -> list[Call] | None:
    return None if reduction else [partial(np.subtract, values, targets, output), partial(np.square, output, output)]


def _translate_mse_backward(
    output: np.ndarray, gradient: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int
) -> list[Call] | None:
    doubling, scaling = partial(np.add, output, output, output), partial(np.multiply, output, gradient, output)
    return None if reduction else [partial(np.subtract, values, targets, output), doubling, scaling]


def _translate_norm(output: np.ndarray, array: np.ndarray, order: float = 2, *axes: Any) -> list[Call] | None:
    return None if axes else _translate_norms([output], [array], order)


def _translate_norms(outputs: list[np.ndarray], arrays: list[np.ndarray], order: float = 2) -> list[Call] | None:
    if order != 2 or not all(array.flags.c_contiguous for array in arrays):
        return None
    calls: list[Call] = []
    for output, vector in zip(outputs, map(np.ravel, arrays), strict=True):
        # BLAS would start threads for a long vector.
        is_short = vector.size <= _MAX_DOT_LENGTH
        tensor = th.from_numpy(vector)
        calls.append(
            partial(vector.dot, vector, output)
            if is_short
            else partial(th.dot, tensor, tensor, out=th.from_numpy(output))
        )
        calls.append(partial(np.sqrt, output, output))
    return calls


def _translate_in_place_list(function: np.ufunc) -> Translator:
    def translate(_: None, arrays: list[np.ndarray], operands: Any, alpha: float = 1) -> list[Call] | None:
        operands = operands if isinstance(operands, list) else [operands] * len(arrays)
        pairs = zip(arrays, operands, strict=True)
        return (
            None
            if alpha != 1
            else [partial(function, array, _convert_scalar(operand, array.dtype), array) for array, operand in pairs]
        )

    return translate


def _translate_clamp(output: np.ndarray, array: np.ndarray, min: Any = None, max: Any = None) -> list[Call]:
    calls: list[Call] = []
    for function, bound in ((np.maximum, min), (np.minimum, max)):
        if bound is not None:
            calls.append(
                partial(function, output if calls else array, _convert_scalar(bound, output.dtype), out=output)
            )
    return calls


def _translate_relu_backward(output: np.ndarray, gradient: np.ndarray, array: np.ndarray, limit: float) -> list[Call]:
    is_active = np.empty(array.shape, bool)
    return [
        partial(np.greater, array, _convert_scalar(limit, array.dtype), is_active),
        partial(np.multiply, gradient, is_active, output),
    ]


def _translate_where(output: np.ndarray, condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> list[Call]:
    # `copyto(where=)` is several times slower on an irregular condition.
    return [lambda: np.copyto(output, np.where(condition, chosen, other))]


def _translate_argmax(
    output: np.ndarray, array: np.ndarray, dim: int | None = None, keepdim: bool = False
) -> list[Call]:
    return [partial(array.argmax, dim, output, keepdims=keepdim)]


def _translate_copy(output: np.ndarray, array: np.ndarray, **_: Any) -> list[Call]:
    return [partial(np.copyto, output, array, "unsafe")]


def _translate_stack(output: np.ndarray, arrays: list[np.ndarray], dim: int = 0) -> list[Call]:
    return [partial(np.concatenate, [np.expand_dims(array, dim) for array in arrays], dim, output)]


TRANSLATORS: dict[Any, Translator] = {
    aten.mm.default: _translate_mm,
    aten.addmm.default: _translate_addmm,
    aten.convolution.default: _translate_convolution,
    aten.gather.default: _translate_gather,
    aten.scatter_add.default: _translate_scatter_add,
    aten.mse_loss.default: _translate_mse,
    aten.mse_loss_backward.default: _translate_mse_backward,
    aten.bitwise_and.Tensor: lambda output, left, right: [_bind_binary(np.bitwise_and, left, right, output)],
    aten.smooth_l1_loss.default: _translate_huber,
    aten.smooth_l1_loss_backward.default: _translate_huber_backward,
    aten.linalg_vector_norm.default: _translate_norm,
    aten._foreach_norm.Scalar: _translate_norms,
    aten._foreach_add_.Scalar: _translate_in_place_list(np.add),
    aten._foreach_sub_.List: _translate_in_place_list(np.subtract),
    aten.relu_.default: partial(_translate_clamp, min=0),
    aten.relu.default: partial(_translate_clamp, min=0),
    aten.threshold_backward.default: _translate_relu_backward,
    aten.clamp.default: _translate_clamp,
    aten.clamp.Tensor: _translate_clamp,
    aten.where.self: _translate_where,
    aten.argmax.default: _translate_argmax,
    aten.clone.default: _translate_copy,
    aten._to_copy.default: _translate_copy,
    aten.zeros.default: lambda output, *_, **__: [partial(output.fill, 0)],
    aten.cat.default: lambda output, arrays, dim=0: [partial(np.concatenate, arrays, dim, output)],
    aten.stack.default: _translate_stack,
    aten.round.default: _translate_unary(np.rint),
    aten.neg.default: _translate_unary(np.negative),
    aten.abs.default: _translate_unary(np.abs),
    aten.sqrt.default: _translate_unary(np.sqrt),
    aten.bitwise_not.default: _translate_unary(np.invert),
    aten.add.Tensor: _translate_binary(np.add),
    aten.add_.Tensor: _translate_binary(np.add),
    aten.sub.Tensor: _translate_binary(np.subtract),
    aten.sub_.Tensor: _translate_binary(np.subtract),
    aten.mul_.Tensor: _translate_binary(np.multiply),
    aten.mul.Tensor: _translate_binary(np.multiply),
    aten.mul.Scalar: _translate_binary(np.multiply),
    aten.div.Tensor: _translate_binary(np.divide),
    aten.div.Scalar: _translate_binary(np.divide),
    aten.eq.Scalar: _translate_binary(np.equal),
    aten.gt.Scalar: _translate_binary(np.greater),
    aten.lt.Scalar: _translate_binary(np.less),
    aten.sum.default: _translate_reduction(np.add),
    aten.sum.dim_IntList: _translate_reduction(np.add),
    aten.mean.default: _translate_reduction(np.add, is_mean=True),
    aten.mean.dim: _translate_reduction(np.add, is_mean=True),
    aten.amax.default: _translate_reduction(np.maximum),
    aten.amin.default: _translate_reduction(np.minimum),
}
