"""``NatureCNN``'s convolutions, for dense images and for sparse ones."""

from typing import Any, cast

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dueling.kernels.matmul import apply_linear
from sb3_dueling.kernels.sparse_images import CELL_SIZE, MIN_SPARSE_IMAGE_COUNT, PARITY_COUNT, SparseImages

_GEOMETRY = [((kernel, kernel), (stride, stride), (0, 0), (1, 1), 1) for kernel, stride in ((8, 4), (4, 2), (3, 1))]
# These treat each position alike, so background positions still share one vector after them.
_POINTWISE_LAYERS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh)


def _transpose_rows(rows: th.Tensor, group_count: int) -> th.Tensor:
    """Read each row as a matrix with ``group_count`` rows, and transpose it. ``permute`` takes four times as long."""
    return F.channel_shuffle(rows.reshape(len(rows), 1, 1, -1).permute(0, 3, 1, 2), group_count).flatten(1)


class _SumProducts(th.autograd.Function):
    """For each window, the sum of its rows of ``products``. Torch's own backward pass is far slower."""

    @staticmethod
    def forward(ctx: Any, products: th.Tensor, windows: np.ndarray, bias: th.Tensor) -> th.Tensor:
        ctx.windows, ctx.shape = windows, products.shape
        rows, starts = th.from_numpy(windows.ravel()), th.arange(0, windows.size, windows.shape[1])
        return th.embedding_bag(products.detach().view(-1, bias.shape[0]), rows, starts)[0].add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> tuple[th.Tensor, None, th.Tensor]:
        # A background product, which window 0 consists of, is in many windows. Any other is in one, or in none.
        windows, (window_count, tap_count) = ctx.windows, ctx.windows.shape
        sources = np.full(ctx.shape.numel() // gradient.shape[1], window_count + tap_count)
        sources[windows] = np.arange(window_count)[:, None]
        sources[windows[0]] = np.arange(window_count, window_count + tap_count)
        background_sums = th.from_numpy((windows == windows[0]).T).to(gradient.dtype) @ gradient
        candidates = th.cat([gradient, background_sums, gradient.new_zeros(1, gradient.shape[1])])
        return candidates.index_select(0, th.from_numpy(sources)).view(ctx.shape), None, gradient.sum(0)


def _gather_windows(table: th.Tensor, windows: np.ndarray) -> th.Tensor:
    return table.index_select(0, th.from_numpy(windows.ravel())).view(len(windows), -1)


def _convolve_cells(cells: th.Tensor, windows: np.ndarray, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
    tap_weights = weight.reshape(len(weight), -1, 2, CELL_SIZE, 2, CELL_SIZE).permute(2, 4, 0, 1, 3, 5)
    return _SumProducts.apply(apply_linear(cells, tap_weights.reshape(-1, cells.shape[1]), None), windows, bias)


def _convolve_by_parity(table: th.Tensor, windows: np.ndarray, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
    channel_count = table.shape[1]
    # From (output, input, tap row, parity row, tap column, parity column) to (parity, tap and output, input)
    tap_weights = _transpose_rows(weight.reshape(1, -1), len(weight) * channel_count).view(2, 2, 2, 2, -1)
    tap_weights = tap_weights.permute(1, 3, 0, 2, 4).reshape(PARITY_COUNT, -1, channel_count)
    return _SumProducts.apply(table.view(PARITY_COUNT, -1, channel_count).bmm(tap_weights.mT), windows, bias)


def _convolve_windows(table: th.Tensor, windows: np.ndarray, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
    return apply_linear(_gather_windows(table, windows), _transpose_rows(weight, table.shape[1]), bias)


def scale_gradient(tensor: th.Tensor, scale: float) -> th.Tensor:
    """The identity, whose backward pass multiplies by ``scale``."""
    if tensor.requires_grad and scale != 1:
        tensor.register_hook(lambda gradient: gradient * scale)
    return tensor


class Convolutions(nn.Sequential):
    """Convolutions, activations and a final ``Flatten``. Both kinds of input give one result, up to rounding."""

    gradient_scale = 1.0

    def supports_sparse_images(self) -> bool:
        *layers, last_layer = self
        geometry = [
            (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
            if type(layer) is nn.Conv2d and layer.bias is not None and layer.bias.dtype == th.float32
            else None
            for layer in layers
            if type(layer) not in _POINTWISE_LAYERS
        ]
        return geometry == _GEOMETRY and type(last_layer) is nn.Flatten and type(layers[0]) is nn.Conv2d

    def forward(self, images: th.Tensor | SparseImages) -> th.Tensor:
        if isinstance(images, SparseImages):
            features = self._convolve_sparse(images)
        else:
            # A recording convolves a few images faster in their own memory format.
            is_replayed = images.is_cpu and not th.compiler.is_compiling() and len(images) < MIN_SPARSE_IMAGE_COUNT
            features = super().forward(images if is_replayed else images.contiguous(memory_format=th.channels_last))
        return scale_gradient(features, self.gradient_scale)

    def _convolve_sparse(self, images: SparseImages) -> th.Tensor:
        table = images.cells
        convolutions = zip((_convolve_cells, _convolve_by_parity, _convolve_windows), images.windows, strict=True)
        *layers, _ = self
        for layer in layers:
            if type(layer) is nn.Conv2d:
                convolve, windows = next(convolutions)
                table = convolve(table, windows, layer.weight, cast(th.Tensor, layer.bias))
            else:
                table = layer.forward(table)
        # Column-major features suit the dense layer that follows.
        maps = _gather_windows(table, images.layout.reshape(1, -1))
        return _transpose_rows(maps, images.layout.size).view(-1, images.layout.shape[1]).T
