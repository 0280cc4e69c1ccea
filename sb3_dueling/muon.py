"""
The Muon optimizer (Jordan et al. 2024) for a whole Q-network.

``torch.optim.Muon`` takes neither convolutions nor biases, and computes in bf16, which most CPUs only emulate.
"""

import math
from collections.abc import Callable
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from sb3_dueling.networks.q_network import get_output_layers

# Of the odd polynomial whose repeated application moves each singular value in (0, 1] to about 1
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
# Rounding gives a Gram matrix negative eigenvalues, which each iteration amplifies. So it is recomputed once.
_ITERATION_COUNTS = (2, 3)
# Products of smaller entries, such as an inactive unit's, would be denormal numbers, which CPUs handle slowly.
_MIN_ENTRY = 1e-9
_MIN_NORM = 1e-12


def orthogonalize_matrix(matrix: th.Tensor) -> th.Tensor:
    """Newton-Schulz iterations, on the smaller Gram matrix: the singular vectors stay, and the values approach 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = F.hardshrink(matrix / matrix.norm().clamp(min=_MIN_NORM), _MIN_ENTRY)
    for iteration_count in _ITERATION_COUNTS:
        gram, factors = matrix @ matrix.T, list[th.Tensor]()
        for _ in range(iteration_count):
            if factors:
                gram = factors[-1] @ gram @ factors[-1]
            factors.append(th.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC))
            factors[-1].diagonal().add_(_LINEAR)
        matrix = th.linalg.multi_dot([*factors, matrix])
    return matrix


def group_parameters(network: nn.Module) -> list[dict[str, Any]]:
    """``Muon``'s parameter groups for a Q-network: the weights of its hidden layers, and all other parameters."""
    # A custom stream may end in a block of several layers, of which only the last is not hidden.
    output_layers = [[*layer.modules()][-1] for layer in get_output_layers(network)]
    output_parameters = {parameter for layer in output_layers for parameter in layer.parameters()}
    groups: list[dict[str, Any]] = [{"params": [], "is_hidden": is_hidden} for is_hidden in (False, True)]
    for parameter in network.parameters():
        groups[parameter.ndim > 1 and parameter not in output_parameters]["params"].append(parameter)
    return groups


class Muon(th.optim.Optimizer):
    """
    Steps each weight of a group with ``is_hidden`` along its orthogonalized Nesterov momentum. The rest get AdamW.

    :param betas: AdamW's. The first is also the hidden weights' momentum.
    :param hidden_gain: The root mean square of a hidden weight's step, in units of ``lr``. Adam's is about 0.2.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 2e-5,
        weight_decay: float = 0.1,
        hidden_gain: float = 0.8,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "hidden_gain": hidden_gain}
        for name, value in settings.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number >= 0, got {value!r}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers >= 0 and < 1, got {betas!r}.")
        super().__init__(params, settings | {"betas": betas, "is_hidden": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with th.no_grad():
            for group in self.param_groups:
                step_parameter = self._step_hidden_weight if group["is_hidden"] else self._step_with_adamw
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        step_parameter(parameter, parameter.grad, group)
        return loss

    def _step_hidden_weight(self, weight: th.Tensor, gradient: th.Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[weight], group["betas"][0]
        if not state:
            state["exp_avg"] = th.zeros_like(weight)
        average = state["exp_avg"].lerp_(gradient, 1 - momentum)
        direction = orthogonalize_matrix(gradient.lerp(average, momentum).flatten(1))
        step_size = group["lr"] * group["hidden_gain"] * math.sqrt(max(direction.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.reshape(weight.shape), alpha=step_size)

    def _step_with_adamw(self, parameter: th.Tensor, gradient: th.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=th.zeros(()), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
        adamw(
            [parameter],
            [gradient],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "eps", "weight_decay")},
        )
