"""Large fp32 linear layers on x86 CPUs, each product by the library and in the order that is fastest for it."""

from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dueling.kernels.scope import allows_custom_kernels

_CAPABILITY = th.backends.cpu.get_cpu_capability()
HAS_ONEDNN = th.backends.mkldnn.is_available() and _CAPABILITY in ("AVX2", "AVX512")
# Torch gives fp32 products to MKL, which leaves AMD's AVX-512 unused. On Intel's CPUs, MKL is the faster.
PREFERS_ONEDNN = HAS_ONEDNN and _CAPABILITY == "AVX512" and "Intel" not in th.cpu.get_capabilities()["cpu_name"]
# From these sizes, oneDNN repays the cost of calling it.
_MIN_MULTIPLICATIONS, _MIN_ROW_COUNT = 2**21, 4


def pad_row_count(row_count: int) -> int:
    """A slightly larger, rounder row count: oneDNN compiles a kernel for each distinct shape."""
    step = 1 << max(row_count.bit_length() - 5, 3) if PREFERS_ONEDNN else 1
    return -(-row_count // step) * step


def _multiply_with_onednn(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    return th.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


def _is_wide(inputs: th.Tensor, weight: th.Tensor) -> bool:
    """Such a weight comes from main memory. As the left factor it is read while the product is computed."""
    return weight.shape[0] > 2 * inputs.shape[0]


class _Product(th.autograd.Function):
    """``inputs @ weight.T``"""

    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, weight: th.Tensor) -> th.Tensor:
        ctx.save_for_backward(inputs, weight)
        if _is_wide(inputs, weight):
            return _multiply_with_onednn(weight, inputs.T).T.contiguous()
        return _multiply_with_onednn(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> tuple[th.Tensor | None, th.Tensor]:
        inputs, weight = ctx.saved_tensors
        multiply = _multiply_with_onednn if PREFERS_ONEDNN else th.mm
        if not ctx.needs_input_grad[0]:
            input_gradient = None
        elif _is_wide(inputs, weight) and not PREFERS_ONEDNN:
            input_gradient = multiply(weight.T, gradient.T.contiguous()).T
        else:
            input_gradient = multiply(gradient, weight)
        return input_gradient, multiply(gradient.T, inputs)


def apply_linear(inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    """``F.linear``"""
    if (
        HAS_ONEDNN
        and allows_custom_kernels()
        and (inputs.is_cpu, inputs.dtype, inputs.ndim) == (True, th.float32, 2)
        and (PREFERS_ONEDNN or _is_wide(inputs, weight))
        and inputs.shape[0] >= max(_MIN_ROW_COUNT, _MIN_MULTIPLICATIONS / weight.numel())
        and not th.is_autocast_enabled("cpu")
    ):
        product = _Product.apply(inputs, weight)
        return product if bias is None else product + bias
    return F.linear(inputs, weight, bias)


class WideLinear(nn.Linear):
    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return apply_linear(inputs, self.weight, self.bias)
