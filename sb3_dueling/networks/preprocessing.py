"""
From observations to what a features extractor computes on, in two steps.

``encode_observation`` is SB3's preprocessing. The fitted normalizers then run as part of the extractor's call, so code
that calls or copies ``features_extractor`` as it would SB3's gets the features that the network uses.
"""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from torch import nn

from sb3_dueling.kernels.convolutions import Convolutions
from sb3_dueling.kernels.scope import allows_custom_kernels
from sb3_dueling.kernels.sparse_images import MIN_SPARSE_IMAGE_COUNT
from sb3_dueling.networks.extractors import LARGE_CNN_TYPES, SmallCNN, get_leaf_extractors, is_builtin_extractor
from sb3_dueling.networks.hooks import count_hooks
from sb3_dueling.networks.normalizers import ImageCenterer, Standardizer
from sb3_dueling.networks.options import NetworkOptions
from sb3_dueling.networks.state_dicts import add_identity_normalizers
from sb3_dueling.trees import get_leaves, map_leaves


class LeafEncoder(nn.Module):
    """SB3's ``preprocess_obs`` for one leaf, with no host read, and for discrete spaces with any ``start``."""

    offsets: th.Tensor

    def __init__(self, space: spaces.Space, normalize_images: bool) -> None:
        super().__init__()
        self.is_scaled = normalize_images and is_image_space(space)
        self.category_count = 0
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
            self.category_count = int(sizes.sum())
            offsets = sizes.cumsum() - sizes - np.ravel(space.start).astype(np.int64)
            self.register_buffer("offsets", th.as_tensor(offsets), persistent=False)

    def forward(self, leaf: th.Tensor) -> th.Tensor:
        if self.category_count:
            columns = leaf.long().reshape(-1, len(self.offsets)) + self.offsets
            return th.zeros(columns.shape[0], self.category_count, device=leaf.device).scatter_(1, columns, 1.0)
        return leaf.float() / 255.0 if self.is_scaled else leaf.float()


def _create_normalizer(
    space: spaces.Space, leaf_extractor: nn.Module, is_builtin: bool, normalize_images: bool, options: NetworkOptions
) -> nn.Module:
    if not isinstance(space, spaces.Box):
        return nn.Identity()
    if is_builtin and isinstance(leaf_extractor, SmallCNN):
        return nn.Identity() if options.standardise is False else Standardizer(leaf_extractor.statistics_shape)
    if is_image_space(space):
        is_default = is_builtin and isinstance(leaf_extractor, LARGE_CNN_TYPES)
        is_centered = normalize_images and (is_default if options.centre_images is None else options.centre_images)
        return ImageCenterer(space.shape, options.blank_rows) if is_centered else nn.Identity()
    is_default = is_builtin and isinstance(leaf_extractor, FlattenExtractor | nn.Flatten)
    is_standardized = is_default if options.standardise is None else options.standardise
    return Standardizer(space.shape) if is_standardized else nn.Identity()


def get_input_normalizers(extractor: nn.Module | None) -> Any:
    """One module for each leaf of an observation, or an empty tuple if no leaf is normalized."""
    return getattr(extractor, "input_normalizers", ())


def attach_normalizers(
    extractor: nn.Module, space: spaces.Space, normalize_images: bool, options: NetworkOptions
) -> None:
    leaves = get_leaves(space)
    normalizers = [
        _create_normalizer(leaf, leaf_extractor, is_builtin_extractor(extractor), normalize_images, options)
        for leaf, leaf_extractor in zip(leaves, get_leaf_extractors(extractor, len(leaves)), strict=True)
    ]
    heights = [module.background.shape[1] for module in normalizers if isinstance(module, ImageCenterer)]
    if options.blank_rows and options.blank_rows >= min(heights, default=0):
        raise ValueError(f"blank_rows={options.blank_rows} requires centre_images=True and images with more rows.")
    if not get_input_normalizers(extractor) and any(type(module) is not nn.Identity for module in normalizers):
        extractor.input_normalizers = nn.ModuleList(normalizers)
        extractor.register_forward_pre_hook(normalize_inputs)
        extractor.register_load_state_dict_pre_hook(add_identity_normalizers)


def encode_observation(observation: Any, space: spaces.Space, encoders: nn.ModuleList, extractor: nn.Module) -> Any:
    remaining_encoders, remaining_normalizers = iter(encoders), iter(get_input_normalizers(extractor))

    def encode_leaf(_: spaces.Space, leaf: th.Tensor) -> th.Tensor:
        encoder, normalizer = next(remaining_encoders), next(remaining_normalizers, None)
        # Centering is faster from the original bytes.
        return leaf if type(normalizer) is ImageCenterer and leaf.dtype == th.uint8 else encoder.forward(leaf)

    return map_leaves(encode_leaf, space, observation)


def _accepts_sparse_images(extractor: nn.Module, leaf_extractor: Any, images: th.Tensor) -> bool:
    """Sparse images bypass the convolutions' ``forward``, and are not the tensors that a hook or a tracer expects."""
    return (
        allows_custom_kernels()
        and images.is_cpu
        and len(images) >= MIN_SPARSE_IMAGE_COUNT
        and type(leaf_extractor) is NatureCNN
        and type(stack := leaf_extractor.cnn) is Convolutions
        and stack.supports_sparse_images()
        and count_hooks({extractor, leaf_extractor, stack, *stack}) == 1
    )


def normalize_inputs(extractor: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The extractor's forward pre-hook."""
    normalizers = extractor.input_normalizers
    pairs = zip(normalizers, get_leaf_extractors(extractor, len(normalizers)), strict=True)

    def normalize_leaf(_: spaces.Space, leaf: th.Tensor) -> Any:
        normalizer, leaf_extractor = next(pairs)
        if type(normalizer) is ImageCenterer:
            return normalizer.forward(leaf, _accepts_sparse_images(extractor, leaf_extractor, leaf))
        return normalizer.forward(leaf)

    return map_leaves(normalize_leaf, extractor._observation_space, args[0]), *args[1:]
