"""A stand-in for SB3's array of image observations."""

from math import prod
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from sb3_dueling.memory import get_memory_limit
from sb3_dueling.replay.frame_matcher import ID_DTYPE
from sb3_dueling.replay.frame_pool import FramePool

# Smaller reads skip the look-up of the memory limit.
_MAX_UNCHECKED_BYTES = 2**26


def is_frame_space(space: spaces.Space) -> TypeGuard[spaces.Box]:
    """Whether an observation is a few large planes, so that sharing planes pays. The file formats depend on this."""
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) >= 3
        and space.shape[0] <= 32
        and prod(space.shape[1:]) >= 256
    )


class FrameArray(NDArrayOperatorsMixin):
    """
    Stands in for a ``(steps, envs, frames, height, width)`` array, and holds one id a frame.

    Any index reads and writes as in NumPy, except that a read which NumPy would return as a view is a read-only copy.

    :param shape: ``(steps, envs, frames)``
    :param pool: Holds the frames. The arrays of observations and of next observations share one.
    """

    def __init__(self, shape: tuple[int, ...], pool: FramePool) -> None:
        self.pool = pool
        self.frame_ids = np.zeros(shape, ID_DTYPE)
        # Observations repeat the previous next observations, while next observations shift them.
        self._predicted_slots = np.arange(1, 1 + shape[2])
        self.shape, self.dtype = shape + pool.frame_shape, pool.dtype
        self.ndim, self.size = len(self.shape), prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        ids = self._select_whole_frames(index)
        if ids is not None:
            result = self._read_frames(np.asarray(ids))
        else:
            expanded_ids = self.frame_ids.reshape(self.frame_ids.shape + (1,) * len(self.pool.frame_shape))
            ids = np.broadcast_to(expanded_ids, self.shape)[index]
            distinct_ids, rows = _factorize(ids)
            frames = self._read_frames(distinct_ids).reshape(len(distinct_ids), prod(self.pool.frame_shape))
            result = frames[rows, _select_offsets(self.pool.frame_shape, self.shape, index)]
        # A write to the result would reach a NumPy array, so it must fail here and not be lost.
        if isinstance(result, np.ndarray) and (np.isscalar(ids) or np.may_share_memory(ids, self.frame_ids)):
            result.flags.writeable = False
        return result

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        if type(index) is int and isinstance(value, np.ndarray) and value.shape == self.shape[1:]:
            self.pool.write(self.frame_ids[index], value, self._predicted_slots)
            return
        # The selected elements are whole frames if possible, and otherwise pixels.
        shape = self.shape if self._select_whole_frames(index) is None else self.frame_ids.shape
        all_steps = np.arange(len(self)).reshape((-1,) + (1,) * (len(shape) - 1))
        steps, rows = _factorize(np.broadcast_to(all_steps, shape)[index])
        observations = self._read_frames(self.frame_ids[steps])
        elements = observations.reshape(len(steps), prod(shape[1:]), *self.shape[len(shape) :])
        elements[rows, _select_offsets(shape[1:], shape, index)] = value
        for step, step_observations in zip(steps, observations, strict=True):
            self.pool.write(self.frame_ids[step], step_observations, self._predicted_slots)

    def _select_whole_frames(self, index: Any) -> np.ndarray | None:
        """The ids that ``index`` selects, or None if it may reach the axes within a frame."""
        entries = index if isinstance(index, tuple) else (index,)
        if any(entry is Ellipsis for entry in entries[:-1]):
            return None
        try:
            return self.frame_ids[index]
        except IndexError:
            return None

    def _read_frames(self, ids: np.ndarray) -> np.ndarray:
        # Decoded frames and their concatenation exist at the same time.
        _check_allocation(2 * ids.size * self.pool.codec.frame_size)
        return self.pool.read(ids)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Image observations are stored as separate frames, so copy=False is impossible.")
        return np.asarray(self._read_frames(self.frame_ids) if copy else self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> object:
        # These would write to a copy.
        if method == "at" or any(isinstance(output, FrameArray) for output in kwargs.get("out", ())):
            return NotImplemented
        arrays = [np.asarray(value) if isinstance(value, FrameArray) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pool" in state:
            vars(self).update(state)
            return
        # Version 0.1 pickled an object array of uncompressed frames.
        shape, dtype = state["shape"], state["dtype"]
        FrameArray.__init__(self, shape[:3], FramePool(spaces.Box(0, 1, shape[2:], dtype.type), shape[1]))
        for step, frames in enumerate(state["frames"]):
            self[step] = np.frombuffer(b"".join(frames.flat), dtype).reshape(shape[1:])


def _check_allocation(byte_count: int) -> None:
    if byte_count > _MAX_UNCHECKED_BYTES and byte_count > get_memory_limit():
        raise MemoryError(f"This selection of image observations needs {byte_count / 1e9:.1f} GB. Select fewer steps.")


def _factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique(values, return_inverse=True)`` for non-negative integers, without a sort."""
    _check_allocation(2 * np.size(values) * np.dtype(np.intp).itemsize)
    is_present = np.zeros(np.max(values, initial=0) + 1, bool)
    is_present[values] = True
    return np.flatnonzero(is_present), (is_present.cumsum() - 1)[values]


def _select_offsets(trailing_shape: tuple[int, ...], shape: tuple[int, ...], index: Any) -> np.ndarray:
    """For each element that ``index`` selects from an array of ``shape``, its flat offset in the trailing axes."""
    return np.broadcast_to(np.arange(prod(trailing_shape)).reshape(trailing_shape), shape)[index]
