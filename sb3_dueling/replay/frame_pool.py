"""Assigns ids to frames so that equal frames are stored once, and frees the frames that nothing refers to."""

from contextlib import suppress
from math import prod

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dueling.replay.frame_codec import FrameCodec
from sb3_dueling.replay.frame_matcher import BLANK_ID, FrameMatcher
from sb3_dueling.replay.frame_stores import CompressedFrameStore, DeviceFrameStore, FrameStore

# Room for the frames that start episodes
_DEVICE_CAPACITY_MARGIN = 1.1
_MAX_DEFERRED_ASSIGNMENTS = 32
_ONE = np.int32(1)


class FramePool:
    """
    The frames of one image entry of the observations.

    :param space: The space of one observation, frames first
    :param n_envs: Number of envs
    """

    def __init__(self, space: spaces.Box, n_envs: int) -> None:
        self.dtype, self.frame_shape = np.dtype(space.dtype), space.shape[1:]
        self.codec = FrameCodec(prod(self.frame_shape) * self.dtype.itemsize)
        self.store: FrameStore = CompressedFrameStore(self.codec)
        self._requested_device: th.device | None = None
        self._tensor_dtype = th.from_numpy(np.empty(0, self.dtype)).dtype
        self._reference_counts = np.zeros(1, np.int32)
        self._added_ids: list[np.ndarray] = []
        self._removed_ids: list[np.ndarray] = []
        self._free_ids: list[int] = []
        self._id_count = 1
        self._n_envs = n_envs
        self._matcher = FrameMatcher(n_envs, space.shape[0], self.codec.frame_size)
        self.store.put([BLANK_ID], [bytes(self.codec.frame_size)])

    @property
    def frame_count(self) -> int:
        self._free_unreferenced_frames()
        return self._id_count - len(self._free_ids) - 1

    @property
    def host_byte_count(self) -> int:
        self._free_unreferenced_frames()
        return self.store.host_byte_count + self._id_count * self._reference_counts.itemsize

    def write(self, destination_ids: np.ndarray, observations: np.ndarray, predicted_slots: np.ndarray) -> None:
        """Store one observation an env, and overwrite ``destination_ids``, of shape ``(n_envs, frames)``, with ids."""
        data = np.ascontiguousarray(observations, self.dtype).view(np.uint8)
        self.assign_ids(destination_ids, self._matcher.match_frames(data, predicted_slots, self.add_frames))

    def add_frames(self, frames: list[bytes]) -> list[int]:
        """Store ``frames`` under new ids, each of which the caller must pass to ``assign_ids``."""
        if not frames:
            return []
        if self.codec.observe_frame(frames[0]) and isinstance(self.store, CompressedFrameStore):
            # The earlier frames shrink too, so that the measured size predicts the full buffer's.
            self.store = self._copy_store(CompressedFrameStore(self.codec))
        ids = self._get_unused_ids(len(frames))
        try:
            self.store.put(ids, frames)
        except th.OutOfMemoryError:
            self.store = self._copy_store(CompressedFrameStore(self.codec))
            self.store.put(ids, frames)
        self._mark_ids_used(ids)
        return ids

    def add_blocks(self, blocks: list[bytes]) -> list[int]:
        """``add_frames`` for frames that ``codec`` has encoded."""
        ids = self._get_unused_ids(len(blocks))
        self.store.put_blocks(ids, blocks)
        self._mark_ids_used(ids)
        return ids

    def _get_unused_ids(self, count: int) -> list[int]:
        reused_ids = self._free_ids[-count:]
        return [*reused_ids, *range(self._id_count, self._id_count + count - len(reused_ids))]

    def _mark_ids_used(self, ids: list[int]) -> None:
        del self._free_ids[-len(ids) :]
        self._id_count = max(self._id_count, ids[-1] + 1)
        if self._id_count > len(self._reference_counts):
            self._reference_counts = np.pad(self._reference_counts, (0, self._id_count // 4 + len(ids)))

    def assign_ids(self, destination_ids: np.ndarray, ids: np.ndarray) -> None:
        """Overwrite ``destination_ids`` with ``ids``. A frame that loses its last reference is freed soon after."""
        self._removed_ids.append(destination_ids.flatten())
        destination_ids[...] = ids
        self._added_ids.append(destination_ids.flatten())
        # Counting has a fixed cost of ten NumPy calls, so it is done for many assignments at once.
        if len(self._added_ids) >= _MAX_DEFERRED_ASSIGNMENTS:
            self._free_unreferenced_frames()

    def _free_unreferenced_frames(self) -> None:
        if not self._added_ids:
            return
        added_ids, removed_ids = np.concatenate(self._added_ids), np.concatenate(self._removed_ids)
        self._added_ids, self._removed_ids = [], []
        removed_ids = removed_ids[removed_ids != BLANK_ID]
        np.add.at(self._reference_counts, added_ids, _ONE)
        np.subtract.at(self._reference_counts, removed_ids, _ONE)
        unreferenced_ids = np.unique(removed_ids[self._reference_counts.take(removed_ids) == 0]).tolist()
        self.store.discard(unreferenced_ids)
        self._free_ids += unreferenced_ids

    def read(self, ids: np.ndarray) -> np.ndarray:
        """The frames, in a new array of shape ``(*ids.shape, *frame_shape)``."""
        return self.store.read(ids.ravel()).view(self.dtype).reshape(ids.shape + self.frame_shape)

    def gather(self, ids: np.ndarray) -> th.Tensor:
        """``read``, as a tensor on the device that holds the frames."""
        if ids.size == 0:
            return th.from_numpy(self.read(ids))
        return self.store.gather(ids.ravel()).view(self._tensor_dtype).view(ids.shape + self.frame_shape)

    def select_store(self, device: th.device | None, transition_count: int, transition_capacity: int) -> None:
        """Move the frames to ``device`` if those of a full buffer fit there, deciding once. None is the host."""
        if device == self._requested_device:
            return
        self._requested_device = device
        if isinstance(self.store, DeviceFrameStore):
            self.store = self._copy_store(CompressedFrameStore(self.codec))
        if device is not None:
            # Each env's first observation brings a whole stack, whatever the later ones bring.
            initial_count = self._matcher.frames_per_step
            frames_per_transition = max((self.frame_count - initial_count) / max(transition_count, 1), 1)
            frame_count = frames_per_transition * transition_capacity * _DEVICE_CAPACITY_MARGIN + initial_count
            capacity = int(frame_count) + _MAX_DEFERRED_ASSIGNMENTS * self._n_envs
            with suppress(th.OutOfMemoryError):
                self.store = self._copy_store(DeviceFrameStore(self.codec, capacity, device))

    def _copy_store(self, store: FrameStore) -> FrameStore:
        self.store.copy_to(store, np.delete(np.arange(self._id_count), self._free_ids).tolist())
        return store

    def __getstate__(self) -> dict[str, object]:
        """A copy holds its frames on the host until it is sampled, so that it loads on a machine without the device."""
        state = vars(self) | {"_requested_device": None}
        if isinstance(self.store, DeviceFrameStore):
            state["store"] = self._copy_store(CompressedFrameStore(self.codec))
        return state
