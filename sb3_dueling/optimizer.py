"""The optimizer's step, with gradient clipping and a guard against non-finite gradients, and no host read."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch.nn import functional as F
from torch.utils._triton import has_triton_package

# Torch's first optimizer imports Triton, which crashes if an env's window has loaded Mesa's LLVM. So import it now.
has_triton_package()

_FUSED_OPTIMIZERS = (th.optim.Adam, th.optim.AdamW)
_FUSED_DEVICE_TYPES = ("cpu", "cuda")
# An inactive unit's moments decay into denormal numbers, which CPUs handle slowly. From 1e-30 that takes 175 steps.
_MIN_MOMENT, MOMENT_FLUSH_INTERVAL = 1e-30, 128


def add_fused_option(optimizer_class: type[th.optim.Optimizer], kwargs: dict[str, Any]) -> dict[str, Any]:
    if optimizer_class in _FUSED_OPTIMIZERS and not kwargs.keys() & {"foreach", "differentiable"}:
        return {"fused": True, **kwargs}
    return kwargs


def disable_unsupported_fusion(optimizer: th.optim.Optimizer) -> None:
    """The optimizer is constructed, and may be loaded, without regard to the device."""
    for group in optimizer.param_groups:
        if group.get("fused") and group["params"][0].device.type not in _FUSED_DEVICE_TYPES:
            group["fused"] = None


def get_parameters(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_plain_fused_adam(optimizer: th.optim.Optimizer) -> bool:
    """Whether ``step`` runs torch's fused kernel and no other code, such as a hook or a scheduler's wrapper."""
    return (
        type(optimizer) in _FUSED_OPTIMIZERS
        and all(group["fused"] for group in optimizer.param_groups)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and "step" not in vars(optimizer)
    )


def step_optimizer(
    optimizer: th.optim.Optimizer, gradients: Sequence[th.Tensor | None], norm: th.Tensor, max_norm: float
) -> None:
    """
    Step along ``gradients``, clipped to ``max_norm``. If ``norm`` is not finite they do not reach the weights.

    :param gradients: One for each of the optimizer's parameters, or None where a parameter is frozen or unused
    :param norm: Their total norm
    """
    parameters = get_parameters(optimizer)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    is_finite = norm < math.inf
    divisor = ((norm + 1e-6) / max_norm).clamp(min=1)
    if is_plain_fused_adam(optimizer):
        # GradScaler's protocol: the kernel divides, or skips the step, in its single pass over the weights.
        vars(optimizer).update(grad_scale=divisor, found_inf=(~is_finite).float())
        try:
            optimizer.step()
        finally:
            vars(optimizer).update(grad_scale=None, found_inf=None)
    else:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = th.where(is_finite, parameter.grad / divisor, 0)
        optimizer.step()


def flush_denormal_moments(optimizer: th.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
            state[name].copy_(F.hardshrink(state[name], _MIN_MOMENT))
