"""Creates, fills and reads the buffer's columns, each of shape ``(steps, n_envs, ...)``."""

from math import prod
from typing import TypeGuard

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_dueling.replay.frame_matcher import ID_DTYPE
from sb3_dueling.replay.frame_pool import FramePool
from sb3_dueling.replay.frame_stores import BLOCK_OVERHEAD_BYTES
from sb3_dueling.replay.frames import FrameArray, is_frame_space

Column = np.ndarray | FrameArray
_MAX_LZ4_RATIO = 255


def create_observation_column(space: spaces.Space, step_count: int, n_envs: int, other: Column | None = None) -> Column:
    """:param other: The column of the transitions' other observation, to share frames with"""
    if is_frame_space(space):
        pool = other.pool if isinstance(other, FrameArray) else FramePool(space, n_envs)
        return FrameArray((step_count, n_envs, space.shape[0]), pool)
    return np.zeros((step_count, n_envs, *get_obs_shape(space)), space.dtype)


def get_observation_bytes(space: spaces.Space) -> int:
    """The bytes of one transition in the two columns of ``space``, without the frames that they refer to."""
    if is_frame_space(space):
        return 2 * space.shape[0] * np.dtype(ID_DTYPE).itemsize
    return 2 * prod(space.shape or ()) * np.dtype(space.dtype).itemsize


def get_min_frame_bytes(space: spaces.Space, stack_size: int) -> int:
    """The bytes of one transition's new frames, at the best ratio that LZ4 can reach."""
    if not is_frame_space(space):
        return 0
    block_size = prod(space.shape[1:]) * np.dtype(space.dtype).itemsize // _MAX_LZ4_RATIO
    return max(space.shape[0] // stack_size, 1) * (block_size + BLOCK_OVERHEAD_BYTES)


def convert_step(column: Column, value: ArrayLike, name: str) -> np.ndarray:
    """Convert ``value`` to the dtype and shape of one step of ``column``, without mixing up its axes."""
    array, shape = np.asarray(value, column.dtype), column.shape[1:]
    if array.shape == shape:
        return array
    # Adding and removing axes of length 1 keeps the order of the elements.
    if (*array.shape, 1) == shape or array.squeeze().shape == tuple(length for length in shape if length != 1):
        return array.reshape(shape)
    is_channels_last = len(shape) == 4 and shape[1:] != array.shape[-3:] == (*shape[2:], shape[1])
    try:
        return np.broadcast_to(np.moveaxis(array, -1, -3) if is_channels_last else array, shape)
    except ValueError:
        raise ValueError(f"{name} must have shape {shape}, with n_envs first, got {array.shape}.") from None


def shares_pool(column: Column, next_column: Column) -> TypeGuard[FrameArray]:
    """False also where a user has replaced an image column by an array."""
    return type(column) is FrameArray and type(next_column) is FrameArray and column.pool is next_column.pool


def take_rows(column: Column, indices: np.ndarray) -> np.ndarray:
    """The entries at ``position * n_envs + env_index``. One ``take`` is several times faster than indexing by both."""
    if isinstance(column, np.ndarray):
        return column.reshape(-1, *column.shape[2:]).take(indices, axis=0)
    return column.pool.read(take_rows(column.frame_ids, indices))


def take_observations(
    column: Column, next_column: Column, indices: np.ndarray, next_indices: np.ndarray, on_host: bool
) -> tuple[np.ndarray, np.ndarray] | tuple[th.Tensor, th.Tensor]:
    """``take_rows`` of both columns. Unless ``on_host``, frames are gathered on the device that holds them."""
    if not shares_pool(column, next_column):
        return take_rows(column, indices), take_rows(next_column, next_indices)
    assert isinstance(next_column, FrameArray)
    ids = np.array([take_rows(column.frame_ids, indices), take_rows(next_column.frame_ids, next_indices)])
    frames = column.pool.read(ids) if on_host else column.pool.gather(ids)
    return frames[0], frames[1]
