"""The data stream of a saved buffer: its transitions in chunks, oldest first. ``docs/formats.md`` has the layout."""

from collections.abc import Iterator
from math import prod
from typing import IO, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from sb3_dueling.replay.buffer import CompactReplayBuffer, get_chronological_positions
from sb3_dueling.replay.columns import Column, create_observation_column, shares_pool
from sb3_dueling.replay.frame_pool import FramePool
from sb3_dueling.replay.frames import FrameArray, is_frame_space
from sb3_dueling.trees import get_leaves, map_leaves

_CHUNK_STEPS = 256
# Bounds the uncompressed frames that exist at one time.
_FRAME_BATCH_SIZE = 64


class ChunkLayout(NamedTuple):
    """
    What a data stream holds.

    :param keys: The order of a Dict observation's entries, or None for another space
    :param largest_error: The largest TD error so far, or None if there are no priorities
    """

    version: int
    step_count: int
    keys: list[str] | None
    largest_error: float | None
    has_action_masks: bool


class _Entry(NamedTuple):
    space: spaces.Space
    column: Column
    next_column: Column


def _get_entries(buffer: CompactReplayBuffer, keys: list[str] | None) -> tuple[list[_Entry], list[_Entry]]:
    """The observation's entries that are stored as arrays, and those stored as frames, in the order of ``keys``."""
    tree = map_leaves(_Entry, buffer.observation_space, buffer.observations, buffer.next_observations)
    entries = get_leaves(tree) if keys is None else [tree[key] for key in keys]
    frame_entries = [entry for entry in entries if is_frame_space(entry.space)]
    return [entry for entry in entries if not is_frame_space(entry.space)], frame_entries


def _get_array_columns(buffer: CompactReplayBuffer, layout: ChunkLayout) -> list[tuple[Column, DTypeLike | None]]:
    """The columns that are saved as they are, each with its dtype in the file."""
    columns: list[tuple[Column, DTypeLike | None]] = [
        (buffer.actions, buffer.action_space.dtype if layout.version == 1 else np.int64),
        *((column, np.float32) for column in (buffer.rewards, buffer.dones, buffer.timeouts)),
        (buffer.continues, np.uint8),
    ]
    for space, column, next_column in _get_entries(buffer, layout.keys)[0]:
        columns += [(column, space.dtype), (next_column, space.dtype)]
    if layout.has_action_masks:
        columns.append((buffer.allocate_action_masks(), np.uint8))
    return columns


def _get_frame_arrays(entry: _Entry) -> tuple[FrameArray, FrameArray]:
    space, column, next_column = entry
    if not shares_pool(column, next_column):
        # A user has replaced a column, so both are converted to frames again.
        step_count, n_envs = column.shape[:2]
        column = create_observation_column(space, step_count, n_envs)
        next_column = create_observation_column(space, step_count, n_envs, column)
        for step in range(step_count):
            column[step], next_column[step] = entry.column[step], entry.next_column[step]
    assert isinstance(column, FrameArray) and isinstance(next_column, FrameArray)
    return column, next_column


def write_chunks(stream: IO[bytes], buffer: CompactReplayBuffer, layout: ChunkLayout) -> None:
    if layout.step_count == 0:
        return
    positions, columns = get_chronological_positions(buffer), _get_array_columns(buffer, layout)
    if buffer.priorities is not None:
        columns.append((buffer.priorities.errors.reshape(-1, buffer.n_envs), np.float32))
    frame_arrays = [_get_frame_arrays(entry) for entry in _get_entries(buffer, layout.keys)[1]]
    for frame_array, _ in frame_arrays:
        _write_blocks(stream, [frame_array.pool.codec.dictionary])
    for start in range(0, layout.step_count, _CHUNK_STEPS):
        steps = positions[start : start + _CHUNK_STEPS]
        for column, dtype in columns:
            stream.write(np.asarray(column[steps], dtype).tobytes())
        for pair in frame_arrays:
            ids = np.stack([frame_array.frame_ids[steps].swapaxes(0, 1) for frame_array in pair], axis=2)
            distinct_ids, frame_numbers = np.unique(ids, return_inverse=True)
            stream.write(frame_numbers.astype(np.uint32).tobytes())
            for offset in range(0, len(distinct_ids), _FRAME_BATCH_SIZE):
                _write_blocks(stream, pair[0].pool.store.get_blocks(distinct_ids[offset : offset + _FRAME_BATCH_SIZE]))


def _write_blocks(stream: IO[bytes], blocks: list[bytes]) -> None:
    stream.write(b"".join([np.fromiter(map(len, blocks), np.uint32).tobytes(), *blocks]))


def read_chunks(stream: IO[bytes], buffer: CompactReplayBuffer, layout: ChunkLayout) -> Iterator[None]:
    """
    Fill the empty ``buffer``, and yield after each chunk, so that the caller can check the memory in use.

    No count in the stream can cause a read larger than one chunk of the buffer's own spaces.
    """
    if layout.step_count == 0:
        return
    columns = _get_array_columns(buffer, layout)
    frame_arrays = [_get_frame_arrays(entry) for entry in _get_entries(buffer, layout.keys)[1]]
    if layout.version > 1:
        for frame_array, _ in frame_arrays:
            (frame_array.pool.codec.dictionary,) = _read_blocks(stream, 1, frame_array.pool.codec.frame_size)
    if buffer.priorities is not None and layout.largest_error is not None:
        buffer.priorities.largest_error = layout.largest_error
    for start in range(0, layout.step_count, _CHUNK_STEPS):
        stop = min(start + _CHUNK_STEPS, layout.step_count)
        for column, dtype in columns:
            column[start:stop] = _read_array(stream, dtype, stop - start, *column.shape[1:])
        if not buffer.handle_timeout_termination:
            buffer.timeouts[start:stop] = 0
        _read_priorities(stream, buffer, np.arange(start * buffer.n_envs, stop * buffer.n_envs), layout.largest_error)
        for pair in frame_arrays:
            frame_numbers = _read_array(stream, np.uint32, buffer.n_envs, stop - start, 2, pair[0].shape[2])
            frame_count = int(frame_numbers.max()) + 1
            if frame_count != len(np.unique(frame_numbers)):
                raise ValueError("its frame numbers are not consecutive")
            ids = _read_frames(stream, pair[0].pool, frame_count, layout.version)[frame_numbers]
            for side, frame_array in enumerate(pair):
                frame_array.pool.assign_ids(frame_array.frame_ids[start:stop], ids[:, :, side].swapaxes(0, 1))
        buffer.pos, buffer.full = stop % buffer.buffer_size, stop == buffer.buffer_size
        yield


def _read_priorities(
    stream: IO[bytes], buffer: CompactReplayBuffer, indices: np.ndarray, largest_error: float | None
) -> None:
    if largest_error is None:
        errors = np.ones(len(indices), np.float32)
    else:
        errors = _read_array(stream, np.float32, len(indices))
        if not np.all((errors >= 0) & (errors <= np.float32(largest_error))):
            raise ValueError(f"its TD errors are not between 0 and largest_error={largest_error}")
    if buffer.priorities is not None:
        buffer.priorities.update(indices, errors)


def _read_frames(stream: IO[bytes], pool: FramePool, frame_count: int, version: int) -> np.ndarray:
    """Add the next ``frame_count`` frames to ``pool``, and return their ids."""
    ids, frame_size = [], pool.codec.frame_size
    for offset in range(0, frame_count, _FRAME_BATCH_SIZE):
        count = min(_FRAME_BATCH_SIZE, frame_count - offset)
        if version == 1:
            ids += pool.add_frames([read_exactly(stream, frame_size) for _ in range(count)])
            continue
        blocks = _read_blocks(stream, count, frame_size)
        # An invalid block must fail now, and not when training samples it.
        if set(map(len, pool.codec.decode(blocks))) != {frame_size}:
            raise ValueError(f"a frame does not have {frame_size} bytes")
        ids += pool.add_blocks(blocks)
    return np.array(ids)


def _read_blocks(stream: IO[bytes], count: int, max_size: int) -> list[bytes]:
    sizes = _read_array(stream, np.uint32, count).tolist()
    if max(sizes) > max_size:
        raise ValueError(f"a block of {max(sizes)} bytes is larger than a frame")
    return [read_exactly(stream, size) for size in sizes]


def _read_array(stream: IO[bytes], dtype: DTypeLike | None, *shape: int) -> np.ndarray:
    return np.frombuffer(read_exactly(stream, prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise EOFError("its data ends early")
    return data
