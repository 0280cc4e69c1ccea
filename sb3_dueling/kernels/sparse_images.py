"""
Encodes images as the positions at which they differ from a background, for ``NatureCNN``'s convolutions.

A centered background is zero, and the convolutions have no padding, so in each layer all positions that see only
background hold the same vector. A layer is therefore a table with one row for that vector and one for each position
that sees something else.

The first two convolutions have windows that are mostly background, so they multiply each input row by the four taps
that can read it, and each output sums its products. The second has stride 2, so which four taps depends on the parity
of the input's coordinates: its input table has one block of rows, with its own background row, for each parity.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch as th
from numpy.lib.stride_tricks import sliding_window_view

from sb3_dueling.kernels.matmul import pad_row_count

# The first convolution (8×8, stride 4) is a 2×2 one over cells of 4×4 pixels. A cell's row is one uint32.
CELL_SIZE = 4
TAP_COUNT = PARITY_COUNT = 4
# For fewer images, the fixed cost of finding the changes exceeds the saving.
MIN_SPARSE_IMAGE_COUNT = 3
# Above these fractions of changed cells, the dense convolutions are faster: without, and with, a backward pass.
_MAX_CHANGED_FRACTIONS = (0.33, 0.5)
# The fixed cost of the dense convolutions, in cells
_DENSE_OVERHEAD = 200


class SparseImages(NamedTuple):
    """
    :param cells: The table of centered cells
    :param windows: For each output row of the first two convolutions, the products that it sums, numbered
        ``input row * TAP_COUNT + tap``; for each of the third, the input rows under it
    :param layout: The last table's row for each ``(position, image)``
    """

    cells: th.Tensor
    windows: list[np.ndarray]
    layout: np.ndarray


class _Layer(NamedTuple):
    """
    :param window_indices: The input positions under each output position
    :param block_count: The blocks of the output table; positions are ordered by block
    :param taps: For each position of a window, which of its input's products it is; None to gather inputs
    """

    window_indices: np.ndarray
    block_count: int
    taps: np.ndarray | None


def _slide_window(grid: np.ndarray, kernel: int, stride: int) -> np.ndarray:
    windows = sliding_window_view(grid, (kernel, kernel))[::stride, ::stride]
    return windows.reshape(*windows.shape[:2], -1)


@cache
def _get_layers(height: int, width: int) -> list[_Layer]:
    first = _slide_window(np.arange(height * width).reshape(height, width), 2, 1)
    # An odd last row or column is in no window of the second convolution.
    height, width = first.shape[0] // 2, first.shape[1] // 2
    first = first[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1).transpose(1, 3, 0, 2, 4)
    grid = np.arange(4 * height * width).reshape(2, 2, height, width).transpose(2, 0, 3, 1).reshape(2 * height, -1)
    second = _slide_window(grid, 4, 2)
    third = _slide_window(np.arange(second[..., 0].size).reshape(second.shape[:2]), 3, 1)
    taps = np.arange(TAP_COUNT).reshape(2, 2)
    return [
        _Layer(first.reshape(-1, 4), PARITY_COUNT, taps.ravel()),
        _Layer(second.reshape(-1, 16), 1, taps.repeat(2, 0).repeat(2, 1).ravel()),
        _Layer(third.reshape(-1, 9), 1, None),
    ]


def _view_as_cells(images: np.ndarray) -> np.ndarray:
    """``(image, channel, cell row, pixel row, cell column)``, without the edge that no window reaches."""
    image_count, channel_count, height, width = images.shape
    row_count, column_count = height // CELL_SIZE, width // CELL_SIZE
    words = np.ascontiguousarray(images[:, :, : row_count * CELL_SIZE, : column_count * CELL_SIZE]).view(np.uint32)
    return words.reshape(image_count, channel_count, row_count, CELL_SIZE, column_count)


class _Rows(NamedTuple):
    """
    :param by_position: The table row of each ``(position, image)``
    :param background: The background row of each position
    :param changed: The rows of the changed entries, whose positions and images follow
    """

    by_position: np.ndarray
    background: np.ndarray
    row_count: int
    changed: np.ndarray
    positions: np.ndarray
    images: np.ndarray


def _assign_rows(is_changed: np.ndarray, block_count: int) -> _Rows:
    position_count, image_count = is_changed.shape
    changed_indices = is_changed.ravel().nonzero()[0]
    block_ends = changed_indices.searchsorted(np.arange(block_count + 1) * (is_changed.size // block_count))
    changed_counts = block_ends[1:] - block_ends[:-1]
    block_size = pad_row_count(int(changed_counts.max()) + 1)
    block_starts = np.arange(block_count) * block_size
    changed_rows = np.arange(1, len(changed_indices) + 1) + (block_starts - block_ends[:-1]).repeat(changed_counts)
    background_rows = block_starts.repeat(position_count // block_count)
    rows = background_rows.repeat(image_count)
    rows[changed_indices] = changed_rows
    positions, images = np.divmod(changed_indices, image_count)
    return _Rows(
        rows.reshape(is_changed.shape), background_rows, block_count * block_size, changed_rows, positions, images
    )


def sparsify_images(images: np.ndarray, background: np.ndarray, scale: float, blank_rows: int) -> SparseImages | None:
    """``(images - background) * scale`` of uint8 arrays, zero in the top ``blank_rows``. None if dense is faster."""
    image_cells, background_cells = _view_as_cells(images), _view_as_cells(background[None])
    image_count, channel_count, height, _, width = image_cells.shape
    # Reducing over long axes first is several times faster.
    changed_lines = np.logical_or.reduce(
        (image_cells != background_cells).reshape(image_count, channel_count, -1), axis=1
    )
    changed_lines = np.ascontiguousarray(changed_lines.T).reshape(-1, width * image_count)
    changed_lines[:blank_rows] = False
    is_changed = np.logical_or.reduce(changed_lines.reshape(height, CELL_SIZE, -1), axis=1).reshape(-1, image_count)
    if np.count_nonzero(is_changed) > _MAX_CHANGED_FRACTIONS[th.is_grad_enabled()] * is_changed.size + _DENSE_OVERHEAD:
        return None

    rows = _assign_rows(is_changed, 1)
    y, x = np.divmod(rows.positions, width)
    line_offsets = (np.arange(channel_count)[:, None] * height * CELL_SIZE + np.arange(CELL_SIZE)).ravel() * width
    words = (y * (CELL_SIZE * width) + x)[:, None] + line_offsets
    cells = np.zeros((rows.row_count, channel_count, CELL_SIZE, CELL_SIZE), np.float32)
    changed_cells = cells[1 : len(y) + 1]
    np.subtract(
        image_cells.take(words + (rows.images * background_cells.size)[:, None]).view(np.uint8),
        background_cells.take(words).view(np.uint8),
        out=changed_cells.reshape(len(y), cells[0].size),
        dtype=np.float32,
    )
    cells *= scale
    if blank_rows % CELL_SIZE:
        changed_cells[y == blank_rows // CELL_SIZE, :, : blank_rows % CELL_SIZE] = 0

    layer_windows = []
    for window_indices, block_count, taps in _get_layers(height, width):
        is_changed = np.logical_or.reduce(is_changed.take(window_indices.T, axis=0))
        inputs, rows = rows, _assign_rows(is_changed, block_count)
        windows = inputs.background.take(window_indices[:1]).repeat(rows.row_count, axis=0)
        entries = (window_indices * image_count).take(rows.positions, axis=0) + rows.images[:, None]
        windows[rows.changed] = inputs.by_position.take(entries)
        layer_windows.append(windows if taps is None else windows * TAP_COUNT + taps)
    return SparseImages(th.from_numpy(cells.reshape(len(cells), -1)), layer_windows, rows.by_position)
