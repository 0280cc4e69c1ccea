"""Finds the code that users have attached to modules. Torch has no public way to list hooks."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_REGISTRIES = [getattr(torch_module, f"_global{name}") for name in _HOOK_NAMES]


def get_hook_registries(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The live dicts of the hooks that apply to ``modules``."""
    return _GLOBAL_REGISTRIES + [state[name] for state in map(vars, modules) for name in _HOOK_NAMES]


def count_hooks(modules: Iterable[nn.Module]) -> int:
    """A ``forward`` that was replaced on the instance counts as one."""
    modules = list(modules)
    return sum(map(len, get_hook_registries(modules))) + sum(["forward" in vars(module) for module in modules])
