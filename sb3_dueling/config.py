"""The valid values of each parameter of ``DuelingDoubleDQN``. They are checked before any work is done."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dueling.losses import LOSS_FUNCTIONS
from sb3_dueling.memory import get_memory_limit
from sb3_dueling.trees import get_leaves

PRECISIONS = ("auto", "fp32", "bf16")
# An n-step window's indices, flags and rewards, for each of its steps
_WINDOW_STEP_BYTES = 32


class _Constraint(NamedTuple):
    is_valid: Callable[[Any], bool]
    description: str


def _require_choice(*choices: Any) -> _Constraint:
    return _Constraint(choices.__contains__, f"one of {choices}")


def _require_range(kind: type, minimum: float, maximum: float = math.inf) -> _Constraint:
    bounds = f">= {minimum}" if maximum == math.inf else f">= {minimum} and <= {maximum:,}"
    return _Constraint(
        lambda value: isinstance(value, kind) and minimum <= value <= maximum,  # type: ignore[operator]
        f"{'an integer' if kind is Integral else 'a number'} {bounds}",
    )


def _allow_none(constraint: _Constraint) -> _Constraint:
    return _Constraint(lambda value: value is None or constraint.is_valid(value), f"{constraint.description}, or None")


_BOOLEAN, _FRACTION, _NON_NEGATIVE = _require_choice(True, False), _require_range(Real, 0, 1), _require_range(Real, 0)
_WEIGHT, _WINDOW_LENGTH = _require_range(Real, 0, 10**6), _require_range(Integral, 1, 10_000)
_CONSTRAINTS = {
    "learning_rate": _Constraint(
        lambda value: callable(value) or _WEIGHT.is_valid(value), "a number >= 0, or a schedule"
    ),
    "buffer_size": _require_range(Integral, 1),
    "learning_starts": _NON_NEGATIVE,
    "batch_size": _require_range(Integral, 1, 2**20),
    "tau": _FRACTION,
    "gamma": _FRACTION,
    "gradient_steps": _require_range(Integral, -1, 10**6),
    "n_steps": _WINDOW_LENGTH,
    "target_update_interval": _require_range(Real, 1),
    "exploration_fraction": _allow_none(_NON_NEGATIVE),
    "exploration_initial_eps": _FRACTION,
    "exploration_final_eps": _FRACTION,
    "max_grad_norm": _NON_NEGATIVE,
    "double_q": _BOOLEAN,
    "loss": _require_choice(*LOSS_FUNCTIONS),
    "advantage_penalty": _WEIGHT,
    "final_advantage_penalty": _allow_none(_WEIGHT),
    "initial_n_steps": _allow_none(_WINDOW_LENGTH),
    "initial_gamma": _allow_none(_FRACTION),
    "horizon_steps": _allow_none(_NON_NEGATIVE),
    "terminal_on_reward": _BOOLEAN,
    "max_image_shift": _require_range(Integral, 0),
    "prioritized_replay": _BOOLEAN,
    "priority_exponent": _require_range(Real, 0, 10),
    "importance_exponent": _FRACTION,
    "exploration_steps": _allow_none(_NON_NEGATIVE),
    "exploration_repeat": _require_range(Integral, 1, 10**6),
    "greedy_fraction": _FRACTION,
    "evaluation_eps": _allow_none(_FRACTION),
    "use_action_masks": _BOOLEAN,
    "precision": _require_choice(*PRECISIONS),
    "overlap": _BOOLEAN,
    "cuda_fast_path": _BOOLEAN,
}
PARAMETER_NAMES = tuple(_CONSTRAINTS)


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, constraint in _CONSTRAINTS.items():
        if not constraint.is_valid(settings[name]):
            raise ValueError(f"{name} must be {constraint.description}, got {settings[name]!r}.")
    if settings["exploration_fraction"] is not None and settings["exploration_steps"] is not None:
        raise ValueError(
            "exploration_fraction and exploration_steps both set the length of epsilon's decay: set one to None."
        )
    if settings["initial_gamma"] is not None and 1 in (settings["initial_gamma"], settings["gamma"]):
        raise ValueError("initial_gamma anneals the horizon 1 / (1 - gamma), so both it and gamma must be below 1.")
    if settings["policy_kwargs"].get("histogram_bins") and settings["loss"] != "huber":
        raise ValueError(f"histogram_bins selects its own loss, so loss={settings['loss']!r} would have no effect.")


def check_update_memory(space: spaces.Space, batch_size: int, n_steps: int, net_arch: list[int] | None) -> None:
    """Raise ``ValueError`` if a lower bound on the memory of one update exceeds the limit of the process."""
    widths = [sum(math.prod(leaf.shape) for leaf in get_leaves(space)), *(net_arch or ())]
    float_bytes = np.dtype(np.float32).itemsize
    batch_bytes = batch_size * (2 * float_bytes * sum(widths) + n_steps * _WINDOW_STEP_BYTES)
    # Two networks, the gradient and Adam's two moments
    weight_bytes = 5 * float_bytes * sum(map(math.prod, pairwise(widths[1:])))
    if (byte_count := batch_bytes + weight_bytes) > (limit := get_memory_limit()):
        raise ValueError(
            f"An update with batch_size={batch_size}, n_steps={n_steps} and net_arch={net_arch} needs over "
            f"{byte_count / 1e9:.1f} GB, and the memory limit is {limit / 1e9:.1f} GB."
        )
