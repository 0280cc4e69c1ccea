"""Tells whether networks can be captured or copied without changing their behavior, and when that must be redone."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from torch.utils.hooks import RemovableHandle

from sb3_dueling.kernels.convolutions import Convolutions
from sb3_dueling.kernels.matmul import WideLinear
from sb3_dueling.networks.extractors import LARGE_CNN_TYPES, SmallCNN
from sb3_dueling.networks.histogram import ValueHistogram
from sb3_dueling.networks.hooks import count_hooks, get_hook_registries
from sb3_dueling.networks.impala import ResidualBlock
from sb3_dueling.networks.normalizers import ImageCenterer, Standardizer, ValueScaler
from sb3_dueling.networks.pooling import PositionPooling
from sb3_dueling.networks.preprocessing import LeafEncoder, get_input_normalizers
from sb3_dueling.networks.q_network import DuelingQNetwork

# Each is a function of its tensors alone: it has no Python state, no randomness and no training mode.
_PURE_MODULE_TYPES = {
    *(DuelingQNetwork, QNetwork, FlattenExtractor, CombinedExtractor, SmallCNN, *LARGE_CNN_TYPES),
    *(Convolutions, WideLinear, ResidualBlock, LeafEncoder, ImageCenterer, Standardizer, ValueScaler, ValueHistogram),
    *(PositionPooling, nn.Sequential, nn.ModuleDict, nn.ModuleList, nn.Identity, nn.Flatten, nn.Linear, nn.Conv2d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.MaxPool2d, nn.AvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid),
}
# Those with a setting that users may change between two calls
_CONFIGURABLE_TYPES = {nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LeakyReLU, nn.ELU}
_get_tensor_settings = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def has_large_convolutions(network: nn.Module) -> bool:
    """Whether arithmetic, rather than the overhead of each operator, is most of a forward pass."""
    return any(isinstance(module, LARGE_CNN_TYPES) for module in network.modules())


def _find_custom_code(network: nn.Module) -> str | None:
    for module in network.modules():
        if type(module) not in _PURE_MODULE_TYPES:
            return f"the network contains {type(module).__name__}, which may have state or a training mode"
        if count_hooks([module]) > bool(get_input_normalizers(module)):
            return f"{type(module).__name__} has a hook"
    if any(any(_get_tensor_settings(parameter)[1:]) for parameter in network.parameters()):
        return "a parameter has a hook"
    return None


class NetworkGuard:
    """
    A record of the modules, hooks, attributes and memory of ``networks``. The values of their tensors may change.

    :param tracks_gradients: Whether each parameter's ``requires_grad`` and hooks are part of the record
    """

    def __init__(self, networks: Sequence[nn.Module], tracks_gradients: bool) -> None:
        #: Why the networks must run eagerly, or None
        self.custom_code = next(filter(None, map(_find_custom_code, networks)), None)
        modules = list(dict.fromkeys(module for network in networks for module in network.modules()))
        self._hook_registries = get_hook_registries(modules)
        self._next_hook_id, self._hook_count = RemovableHandle.next_id, sum(map(len, self._hook_registries))
        # Counting a module's attributes is enough to notice a replaced `forward`, and reads far less memory.
        self._attributes = [vars(module) for module in modules]
        self._settings = [vars(module) for module in modules if type(module) in _CONFIGURABLE_TYPES]
        self._dicts = self._settings + [module._modules for module in modules if module._modules]
        self._dict_copies = list(map(dict, self._dicts))
        tensor_dicts: list[dict[str, Any]] = [d for module in modules for d in (module._parameters, module._buffers)]
        self._tensor_views = [tensors.values() for tensors in tensor_dicts if tensors]
        self._parameters = list(networks[0].parameters()) if tracks_gradients else []
        # Tensors of other devices may have no address.
        is_addressable = all(tensor.is_cpu or tensor.is_cuda for tensor in networks[0].parameters())
        self._get_address: Callable[[th.Tensor], int] = th.Tensor.data_ptr if is_addressable else id
        self._summary = self._summarize()

    def _summarize(self) -> tuple[Any, ...]:
        # Registering any hook advances `next_id`. Removing one matters only to a network that had one.
        if self.custom_code or RemovableHandle.next_id != self._next_hook_id:
            self._next_hook_id, self._hook_count = RemovableHandle.next_id, sum(map(len, self._hook_registries))
        return (
            self._hook_count,
            sum(map(len, self._attributes)),
            [self._get_address(tensor) for view in self._tensor_views for tensor in view if tensor is not None],
            list(map(_get_tensor_settings, self._parameters)),
        )

    def is_current(self) -> bool:
        if self._dicts != self._dict_copies:
            # No pure module depends on its training mode.
            for settings, copy in zip(self._settings, self._dict_copies, strict=False):
                copy["training"] = settings["training"]
            if self._dicts != self._dict_copies:
                return False
        return self._summarize() == self._summary
