"""Layers that remove the env's units from the network's inputs and outputs. Each is the identity until it is fitted."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_dueling.kernels.image_shifts import shift_images
from sb3_dueling.kernels.memory_formats import interleave_channels
from sb3_dueling.kernels.scope import FORWARD_SCOPE
from sb3_dueling.kernels.sparse_images import SparseImages, sparsify_images

# A centered screen is nearly all zeros, so the rest can be larger than SB3's range of 0 to 1.
CENTERED_SCALE = 4 / 255
# `VecNormalize`'s. A feature that has hardly varied yet would otherwise dominate the rest when it does.
_MIN_VARIANCE, MAX_DEVIATIONS = 1e-8, 10.0
# Below this fraction of the mean, a deviation is fp32's rounding error.
_MIN_RELATIVE_DEVIATION = 1e-5


class Normalizer(nn.Module):
    """
    Holds fitted statistics as floating-point buffers, so that they are saved, moved and averaged with the weights.

    :param identity_state: Each buffer's value before the first fit
    """

    #: Nonzero once the statistics no longer change
    frozen: th.Tensor
    #: Of the network's initial weights, until training starts; then 0
    weights_checksum: th.Tensor

    def __init__(self, **identity_state: th.Tensor) -> None:
        super().__init__()
        self.identity_state = identity_state | {"frozen": th.zeros(()), "weights_checksum": th.zeros(())}
        for name, value in self.identity_state.items():
            self.register_buffer(name, value.clone())


class Standardizer(Normalizer):
    """
    Gives each feature the mean 0 and variance 1, over all the observations that ``update`` has had.

    :param shape: Of the statistics. An axis of length 1 is pooled.
    """

    mean: th.Tensor
    variance: th.Tensor
    count: th.Tensor
    limit: th.Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(mean=th.zeros(shape), variance=th.ones(shape), count=th.zeros(()), limit=th.tensor(1e30))

    def update(self, inputs: th.Tensor) -> None:
        pooled_axes = [0, *(axis for axis, length in enumerate(self.mean.shape, 1) if length == 1)]
        variance, mean = (moment[0] for moment in th.var_mean(inputs, pooled_axes, correction=0, keepdim=True))
        fraction = len(inputs) / self.count.add_(len(inputs))
        variance = variance.maximum((_MIN_RELATIVE_DEVIATION * mean).square())
        self.variance.lerp_(variance, fraction).add_(fraction * (1 - fraction) * (mean - self.mean).square())
        self.mean.lerp_(mean, fraction)
        self.limit.fill_(MAX_DEVIATIONS)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        # Noise added to the state dict can make a variance negative.
        deviation = (self.variance.abs() + _MIN_VARIANCE).sqrt()
        return ((inputs - self.mean) / deviation).clamp(-self.limit, self.limit)


class ImageCenterer(Normalizer):
    """
    Subtracts a fixed background from images: the per-pixel median of the first frames of training.

    :param shape: Of one image, channels first
    :param blank_rows: Rows at the top that always count as background
    """

    background: th.Tensor
    scale: th.Tensor
    visible_rows: th.Tensor

    def __init__(self, shape: Sequence[int], blank_rows: int = 0) -> None:
        super().__init__(background=th.zeros(shape), scale=th.tensor(1 / 255))
        # A snapshot of the network keeps this key, and so shares the cache.
        self.cache_key = id(self)
        self.register_buffer("visible_rows", (th.arange(shape[1]) >= blank_rows).float()[:, None], persistent=False)

    def fit(self, images: th.Tensor, freeze: bool) -> None:
        self.background.copy_(images.cpu().median(dim=0).values)
        self.scale.fill_(CENTERED_SCALE)
        self.frozen.fill_(freeze)

    def forward(self, images: th.Tensor, allows_sparse: bool = False) -> th.Tensor | SparseImages:
        """``images`` are uint8, or floats in SB3's range of 0 to 1."""
        scope, key = FORWARD_SCOPE.get(), (self.cache_key, id(images), allows_sparse)
        cache, shift = ({}, None) if scope is None else (scope.cache, scope.image_shift)
        if key not in cache:
            # Holding `images` keeps its id from being reused.
            cache[key] = images, self._center(images, shift, allows_sparse)
        return cache[key][1]

    def _center(self, images: th.Tensor, shift: th.Tensor | None, allows_sparse: bool) -> th.Tensor | SparseImages:
        background, visible_rows = self.background.round(), self.visible_rows
        if shift is not None:
            background, visible_rows = shift_images(background, shift), shift_images(visible_rows, shift)
        if allows_sparse and images.dtype == th.uint8:
            blank_rows = len(visible_rows) - int(visible_rows.sum())
            sparse = sparsify_images(images.numpy(), background.numpy().astype(np.uint8), self.scale.item(), blank_rows)
            if sparse is not None:
                return sparse
            images = interleave_channels(images)
        pixels = images.float() if images.dtype == th.uint8 else images * 255
        scale = self.scale * visible_rows
        if allows_sparse and not pixels.is_contiguous():
            # Operands in the memory format of the images keep the loops vectorized.
            background, scale = (th.empty_like(pixels[:1]).copy_(operand) for operand in (background, scale))
        return pixels.sub_(background).mul_(scale)


class ValueScaler(Normalizer):
    """Converts the head's outputs to the env's units of reward."""

    scale: th.Tensor
    #: The root mean square of the nonzero rewards so far, which ``scale`` follows in steps, and their number
    reward_rms: th.Tensor
    reward_count: th.Tensor

    def __init__(self) -> None:
        super().__init__(scale=th.ones(()), reward_rms=th.zeros(()), reward_count=th.zeros(()))

    def forward(self, values: th.Tensor) -> th.Tensor:
        return values * self.scale
