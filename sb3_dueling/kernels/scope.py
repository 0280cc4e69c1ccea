"""Settings for the forward passes of one stage of an update. Each thread has its own."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch as th


@dataclass
class ForwardScope:
    """
    :param uses_bf16: Whether the features extractor runs in bf16
    :param image_shift: The shift of the input images, which their background must also get
    :param cache: Through it, the online and the target network preprocess a batch once
    """

    uses_bf16: bool
    image_shift: th.Tensor | None = None
    cache: dict[Any, Any] = field(default_factory=dict)


FORWARD_SCOPE: ContextVar[ForwardScope | None] = ContextVar("forward_scope", default=None)


def create_scope(uses_bf16: bool, image_shift: th.Tensor | None = None) -> ForwardScope:
    """A scope inside another shares its cache."""
    outer_scope = FORWARD_SCOPE.get()
    return ForwardScope(uses_bf16, image_shift, {} if outer_scope is None else outer_scope.cache)


def allows_custom_kernels() -> bool:
    """They have only first derivatives and cannot be traced, so a user's own differentiation gets plain torch."""
    if th.compiler.is_compiling() or th.jit.is_tracing():
        return False
    return FORWARD_SCOPE.get() is not None or not th.is_grad_enabled()
