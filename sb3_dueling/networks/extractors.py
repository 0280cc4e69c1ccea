"""The built-in features extractors: SB3's own, with faster layers, and a small CNN for what they cannot take."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_dueling.kernels.convolutions import Convolutions
from sb3_dueling.kernels.matmul import WideLinear
from sb3_dueling.networks.impala import ImpalaCNN
from sb3_dueling.networks.options import NetworkOptions
from sb3_dueling.networks.pooling import PositionPooling

#: The extractors for full-size images. Each has convolutions as ``cnn``, and ``linear`` ends in one dense layer.
LARGE_CNN_TYPES = (NatureCNN, ImpalaCNN)
_MIN_NATURE_CNN_SIDE, _MAX_WIDTH, _MAX_POOLED_CHANNELS = 36, 16, 4096
# `SmallCNN` halves a grid until it has at most this many positions.
_MAX_POSITION_COUNT = 256
_MIN_GRID_SIDE = 3


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal axes are the spatial ones. Otherwise the shorter end holds the channels."""
    first, middle, last = shape
    return first == middle or (middle != last and last < first)


class SmallCNN(BaseFeaturesExtractor):
    """
    3×3 convolutions and a dense layer, for small images and for boolean or float grids, channels first or last.

    :param observation_space: A ``Box`` of two or three axes
    :param features_dim: Width of the dense layer
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        shape = observation_space.shape
        self.has_channels_last = len(shape) == 2 or _has_channels_last(shape)
        self.grid_shape = (*shape, 1)[:3]
        channel_count, height, width = np.roll(self.grid_shape, int(self.has_channels_last)).tolist()
        self.statistics_shape = ((1, 1, channel_count) if self.has_channels_last else (channel_count, 1, 1))[
            : len(shape)
        ]

        layers: list[nn.Module] = []
        while not layers or height * width > _MAX_POSITION_COUNT:
            stride, output_count = 1 + (height * width > _MAX_POSITION_COUNT), 32 if layers else 16
            layers += [nn.Conv2d(channel_count, output_count, 3, stride, padding=1), nn.ReLU()]
            channel_count, height, width = output_count, -(-height // stride), -(-width // stride)
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channel_count * height * width, features_dim), nn.ReLU())

    def forward(self, grids: th.Tensor) -> th.Tensor:
        grids = grids.reshape(-1, *self.grid_shape)
        return self.linear(self.cnn(grids.permute(0, 3, 1, 2) if self.has_channels_last else grids))


def is_builtin_extractor(extractor: nn.Module) -> bool:
    return type(extractor) in (FlattenExtractor, CombinedExtractor, SmallCNN, *LARGE_CNN_TYPES)


def get_leaf_extractors(extractor: nn.Module, leaf_count: int) -> list[nn.Module]:
    """The module that receives each leaf of an observation."""
    return list(extractor.extractors.values()) if type(extractor) is CombinedExtractor else [extractor] * leaf_count


def _fits_nature_cnn(space: spaces.Box, normalized_image: bool) -> bool:
    return is_image_space(space, normalized_image=normalized_image) and min(space.shape[1:]) >= _MIN_NATURE_CNN_SIDE


def needs_small_cnn(space: spaces.Space, normalized_image: bool = False) -> bool:
    """For an entry of a Dict observation, which is flattened if it is not a grid."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or _fits_nature_cnn(space, normalized_image):
        return False
    return is_image_space(space, normalized_image=normalized_image) or sorted(space.shape)[1] >= _MIN_GRID_SIDE


def _create_combined_extractor(space: spaces.Dict, kwargs: dict[str, Any]) -> CombinedExtractor:
    size = {"features_dim": kwargs["cnn_output_dim"]} if "cnn_output_dim" in kwargs else {}
    small_cnns = {
        key: SmallCNN(leaf, **size)  # type: ignore[arg-type]
        for key, leaf in space.items()
        if needs_small_cnn(leaf, kwargs.get("normalized_image", False))
    }
    # A vector of the same width reserves each grid's position among the features.
    entries = [
        (key, spaces.Box(0, 1, (small_cnns[key].features_dim,)) if key in small_cnns else space[key]) for key in space
    ]
    extractor = CombinedExtractor(spaces.Dict(entries), **kwargs)
    extractor.extractors.update(small_cnns)
    extractor._observation_space = space
    return extractor


def _create_nature_cnn(space: spaces.Box, width: float = 1, pooled_channels: int = 0, **kwargs: Any) -> NatureCNN:
    """
    :param width: Multiplies the convolutions' 32, 64 and 64 channels
    :param pooled_channels: If not 0, the dense layer reads this many maxima over the positions, in place of the maps
    """
    if not (isinstance(width, Real) and 0 < width <= _MAX_WIDTH):
        raise ValueError(f"width must be a number > 0 and <= {_MAX_WIDTH}, got {width!r}.")
    if not (
        isinstance(pooled_channels, Integral) and pooled_channels != 1 and 0 <= pooled_channels <= _MAX_POOLED_CHANNELS
    ):
        raise ValueError(
            f"pooled_channels must be 0, or an integer from 2 to {_MAX_POOLED_CHANNELS:,}, got {pooled_channels!r}."
        )
    extractor = NatureCNN(space, **kwargs)
    position_count = extractor.linear[0].in_features // extractor.cnn[-3].out_channels
    if width != 1:
        channel_count: int = space.shape[0]
        for index, layer in enumerate(extractor.cnn):
            if isinstance(layer, nn.Conv2d):
                output_count = math.ceil(width * layer.out_channels)
                extractor.cnn[index] = nn.Conv2d(channel_count, output_count, layer.kernel_size[0], layer.stride[0])
                channel_count = output_count
        extractor.linear[0] = nn.Linear(channel_count * position_count, extractor.features_dim)
    if pooled_channels:
        extractor.linear[0] = nn.Linear(pooled_channels, extractor.features_dim)
        extractor.linear.insert(0, PositionPooling(extractor.cnn[-3].out_channels, position_count, pooled_channels))
    return extractor


def _create_cnn(cnn_class: type, space: Any, kwargs: dict[str, Any], options: NetworkOptions) -> BaseFeaturesExtractor:
    is_grid = cnn_class is NatureCNN and isinstance(space, spaces.Box) and len(space.shape) in (2, 3)
    if options.small_cnn and is_grid and not _fits_nature_cnn(space, kwargs.get("normalized_image", False)):
        return SmallCNN(space, **{name: value for name, value in kwargs.items() if name != "normalized_image"})
    # Each stream takes one half of the dense layer.
    features_dim = kwargs.get("features_dim", 512) * (2 if options.separate_streams else 1)
    kwargs = kwargs | {"features_dim": features_dim}
    return _create_nature_cnn(space, **kwargs) if cnn_class is NatureCNN else cnn_class(space, **kwargs)


def _adapt_nature_cnn(extractor: NatureCNN, he_init: bool) -> None:
    """Substitute faster layers that hold the same parameters under the same names."""
    extractor.cnn = Convolutions(
        *(nn.ReLU(inplace=True) if type(layer) is nn.ReLU else layer for layer in extractor.cnn)
    )
    extractor.linear[-2].__class__ = WideLinear
    for layer in extractor.modules():
        if he_init and isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            # Torch's default shrinks a signal by √6 a layer, until the biases dominate a small sprite.
            layer.weight.detach().mul_(math.sqrt(6))
            nn.init.zeros_(layer.bias)


def create_extractor(
    extractor_class: type[BaseFeaturesExtractor], space: spaces.Space, kwargs: dict[str, Any], options: NetworkOptions
) -> BaseFeaturesExtractor:
    extractor: BaseFeaturesExtractor
    if extractor_class in LARGE_CNN_TYPES:
        extractor = _create_cnn(extractor_class, space, kwargs, options)
    elif extractor_class is CombinedExtractor and options.small_cnn and isinstance(space, spaces.Dict):
        extractor = _create_combined_extractor(space, kwargs)
    else:
        extractor = extractor_class(space, **kwargs)
    for module in list(extractor.modules()) if is_builtin_extractor(extractor) else ():
        if isinstance(module, NatureCNN):
            _adapt_nature_cnn(module, options.he_init)
        if isinstance(module, NatureCNN | ImpalaCNN | SmallCNN) and options.layer_norm:
            module.linear.insert(-1, nn.LayerNorm(module.features_dim))
    return extractor
