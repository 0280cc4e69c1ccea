"""Storage of frames under integer ids: compressed on the host, or uncompressed on a device."""

from abc import ABC, abstractmethod
from itertools import batched

import numpy as np
import torch as th

from sb3_dueling.replay.frame_codec import FrameCodec

#: A list entry, the header of a ``bytes`` object, and the allocator's header and mean padding
BLOCK_OVERHEAD_BYTES = 8 + 33 + 16
_MAX_TRANSFER_BYTES = 2**24
_DEVICE_GROWTH_FACTOR = 1.25


class FrameStore(ABC):
    """
    Maps ids to frames. The caller assigns the ids, densely from 0, and may reuse discarded ones.

    :param codec: Encodes the blocks that are stored or saved
    """

    #: The host memory that the frames occupy
    host_byte_count = 0

    def __init__(self, codec: FrameCodec) -> None:
        self.codec = codec

    @abstractmethod
    def put(self, ids: list[int], frames: list[bytes]) -> None:
        """Store at least one frame. ``th.OutOfMemoryError`` leaves the store unchanged."""

    @abstractmethod
    def discard(self, ids: list[int]) -> None:
        """Declare that these frames are not read again."""

    @abstractmethod
    def read(self, ids: np.ndarray) -> np.ndarray:
        """A new uint8 array on the host, with one row for each of the flat ``ids``."""

    def gather(self, ids: np.ndarray) -> th.Tensor:
        """``read``, as a tensor on the store's device."""
        return th.from_numpy(self.read(ids))

    def get_blocks(self, ids: np.ndarray) -> list[bytes]:
        return self.codec.encode(map(bytes, self.read(ids)))

    def put_blocks(self, ids: list[int], blocks: list[bytes]) -> None:
        self.put(ids, self.codec.decode(blocks))

    def copy_to(self, store: FrameStore, ids: list[int]) -> None:
        # In batches, so that the uncompressed frames are never all on the host.
        for batch in batched(ids, max(_MAX_TRANSFER_BYTES // self.codec.frame_size, 1)):  # noqa: B911
            store.put(list(batch), [frame.tobytes() for frame in self.read(np.array(batch))])


class CompressedFrameStore(FrameStore):
    """One block a frame, in host memory that is allocated as frames arrive."""

    def __init__(self, codec: FrameCodec) -> None:
        super().__init__(codec)
        self._blocks: list[bytes] = []

    def put(self, ids: list[int], frames: list[bytes]) -> None:
        self.put_blocks(ids, self.codec.encode(frames))

    def put_blocks(self, ids: list[int], blocks: list[bytes]) -> None:
        self._blocks += [b""] * (max(ids) + 1 - len(self._blocks))
        for frame_id, block in zip(ids, blocks, strict=True):
            self._blocks[frame_id] = block
        self.host_byte_count += sum(map(len, blocks)) + BLOCK_OVERHEAD_BYTES * len(ids)

    def discard(self, ids: list[int]) -> None:
        for frame_id in ids:
            self.host_byte_count -= len(self._blocks[frame_id]) + BLOCK_OVERHEAD_BYTES
            self._blocks[frame_id] = b""

    def get_blocks(self, ids: np.ndarray) -> list[bytes]:
        return list(map(self._blocks.__getitem__, ids.tolist()))

    def read(self, ids: np.ndarray) -> np.ndarray:
        # The two stacks of a transition overlap, and each distinct frame is decoded once.
        id_list = ids.tolist()
        distinct_ids = dict.fromkeys(id_list)
        frames = dict(zip(distinct_ids, self.codec.decode(map(self._blocks.__getitem__, distinct_ids)), strict=True))
        data = bytearray().join(map(frames.__getitem__, id_list))
        return np.frombuffer(data, np.uint8).reshape(len(ids), self.codec.frame_size)


class DeviceFrameStore(FrameStore):
    """
    Uncompressed frames in one device tensor, which grows on demand.

    New frames wait on the host until the next ``gather``, which then needs one transfer and two kernels.

    :param capacity: Frames to allocate. Raises ``th.OutOfMemoryError`` if they need over half of the free memory.
    """

    def __init__(self, codec: FrameCodec, capacity: int, device: th.device) -> None:
        super().__init__(codec)
        self._device = device
        self._frames = self._allocate_frames(capacity)
        self._pending_frames: dict[int, bytes] = {}

    def _allocate_frames(self, capacity: int) -> th.Tensor:
        # The other half is for the network, its activations and other processes.
        if self._device.type == "cuda" and 2 * capacity * self.codec.frame_size > th.cuda.mem_get_info(self._device)[0]:
            raise th.OutOfMemoryError(f"{capacity:,} frames need more than half of the free memory of {self._device}.")
        # A tensor that is allocated in inference mode cannot be written outside it.
        with th.inference_mode(False):
            return th.empty((capacity, self.codec.frame_size), dtype=th.uint8, device=self._device)

    def put(self, ids: list[int], frames: list[bytes]) -> None:
        if max(ids) >= len(self._frames):
            grown_frames = self._allocate_frames(int((max(ids) + 1) * _DEVICE_GROWTH_FACTOR))
            grown_frames[: len(self._frames)] = self._frames
            self._frames = grown_frames
        if len(self._pending_frames) * self.codec.frame_size >= _MAX_TRANSFER_BYTES:
            self._upload_frames(np.empty(0, np.int64))
        self._pending_frames.update(zip(ids, frames, strict=True))

    def discard(self, ids: list[int]) -> None:
        for frame_id in ids:
            self._pending_frames.pop(frame_id, None)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self.gather(ids).cpu().numpy()

    def gather(self, ids: np.ndarray) -> th.Tensor:
        return self._frames.index_select(0, self._upload_frames(ids))

    def _upload_frames(self, gather_ids: np.ndarray) -> th.Tensor:
        """Write the pending frames, and return ``gather_ids`` on the device, with one asynchronous transfer."""
        pending_count = len(self._pending_frames)
        ids = np.concatenate([np.fromiter(self._pending_frames, np.int64), gather_ids])
        data = np.frombuffer(b"".join([ids.tobytes(), *self._pending_frames.values()]), np.uint8)
        # Torch caches pinned blocks, and reuses one only after the transfer out of it has completed.
        staging = th.empty(len(data), dtype=th.uint8, pin_memory=self._device.type == "cuda")
        staging.numpy()[:] = data
        device_data = staging.to(self._device, non_blocking=True)
        device_ids = device_data[: ids.nbytes].view(th.int64)
        if pending_count:
            self._frames.index_copy_(0, device_ids[:pending_count], device_data[ids.nbytes :].view(pending_count, -1))
            self._pending_frames.clear()
        return device_ids[pending_count:]
