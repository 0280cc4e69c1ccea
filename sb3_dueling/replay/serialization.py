"""Replay buffers on disk. ``docs/formats.md`` describes the formats."""

import io
import json
import os
import pickle
import zlib
from collections.abc import Iterator
from compression.zstd import CompressionParameter, ZstdFile
from contextlib import contextmanager
from typing import IO, Any, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling.files import File, open_for_reading
from sb3_dueling.memory import get_memory_limit
from sb3_dueling.replay.buffer import COLUMN_NAMES, CompactReplayBuffer, is_compact_buffer
from sb3_dueling.replay.chunks import ChunkLayout, read_chunks, read_exactly, write_chunks
from sb3_dueling.replay.conversion import SB3_BUFFER_CLASSES, copy_sb3_transitions
from sb3_dueling.trees import get_leaves, map_leaves

FORMAT_VERSION = 2
_HEADER_MEMBER, _DATA_MEMBER, _PICKLE_MEMBER = "replay/header.json", "replay/data.zst", "replay/pickle.zst"
_MAX_HEADER_BYTES = 2**20
_MAX_STEP_COUNT = 2**40
_READ_SIZE = 2**20
_MAX_COMPRESSION_THREADS = 4


class MismatchError(ValueError):
    """The file holds an intact buffer that this model cannot use."""


class _LimitError(ValueError):
    """The file exceeds what this version or this process can load."""


def write_buffer(archive: ZipFile, buffer: ReplayBuffer, checkpoint_id: str) -> None:
    """
    :param archive: Open for writing; it may hold a model too
    :param buffer: Pickled, unless it is a ``CompactReplayBuffer`` without custom columns
    :param checkpoint_id: Identifies the run and the timestep that the buffer belongs to
    """
    header = {"version": FORMAT_VERSION, "stamp": checkpoint_id, **_describe_spaces(buffer), "steps": buffer.size()}
    chunked_buffer = _get_chunked_buffer(buffer)
    if chunked_buffer is not None:
        header["action_masks"] = chunked_buffer.illegal_action_bits is not None
        if chunked_buffer.size() > 0 and chunked_buffer.priorities is not None:
            header["largest_error"] = chunked_buffer.priorities.largest_error
    header_bytes = json.dumps(header).encode()
    with _open_compressor(archive, _PICKLE_MEMBER if chunked_buffer is None else _DATA_MEMBER) as stream:
        stream.write(_compute_checksum(header_bytes))
        if chunked_buffer is None:
            pickle.dump(buffer, stream, pickle.HIGHEST_PROTOCOL)
        else:
            write_chunks(stream, chunked_buffer, _parse_layout(header))
    archive.writestr(_HEADER_MEMBER, header_bytes)


def read_checkpoint_id(file: File) -> str | None:
    """The checkpoint id of the buffer in ``file``, or None if it has no readable buffer header."""
    try:
        with _report_corruption(file), open_for_reading(file) as stream, ZipFile(stream) as archive:
            checkpoint_id = json.loads(_read_header(archive))["stamp"]
    except ValueError:
        return None
    return checkpoint_id if isinstance(checkpoint_id, str) else None


def read_buffer(stream: IO[bytes], empty_buffer: ReplayBuffer, file: File) -> ReplayBuffer:
    """
    Read a buffer saved by ``write_buffer`` or by SB3. Raises ``ValueError``, naming ``file``, if that is impossible.

    :param stream: The open file
    :param empty_buffer: A new buffer with the model's settings. A ``CompactReplayBuffer`` is filled and returned, and
        grows if the file holds more; a buffer of another class only gives the spaces and ``n_envs``.
    :param file: The name for error messages
    """
    with _report_corruption(file):
        start = stream.tell()
        is_pickle = stream.read(1) == pickle.PROTO
        stream.seek(start)
        if is_pickle:
            return _convert_pickled_buffer(pickle.load(stream), empty_buffer, file)
        with ZipFile(stream) as archive:
            return _read_archive(archive, empty_buffer, file)


@contextmanager
def _report_corruption(file: File) -> Iterator[None]:
    try:
        yield
    except MismatchError, _LimitError:
        raise
    except MemoryError as error:
        raise _LimitError(f"{file} is corrupt, or needs more memory than this process has.") from error
    # zipfile and pickle raise most of the built-in exception types for corrupt input.
    except Exception as error:
        raise ValueError(
            f"{file} is truncated, corrupt or not a replay buffer ({type(error).__name__}: {error})."
        ) from error


def _read_archive(archive: ZipFile, empty_buffer: ReplayBuffer, file: File) -> ReplayBuffer:
    header_bytes = _read_header(archive)
    header = json.loads(header_bytes)
    if type(header["version"]) is int and header["version"] > FORMAT_VERSION:
        raise _LimitError(f"{file} has replay format {header['version']}: upgrade sb3-dueling to read it.")
    layout = _parse_layout(header)
    member = _PICKLE_MEMBER if _PICKLE_MEMBER in archive.namelist() else _DATA_MEMBER
    # zipfile compares the CRC only at the end of a member, which is too late for a streaming reader.
    with _open_member(archive, member) as stream:
        while stream.read(_READ_SIZE):
            pass

    with _open_member(archive, member) as compressed_stream, cast(IO[bytes], ZstdFile(compressed_stream)) as stream:
        if layout.version > 1 and read_exactly(stream, 4) != _compute_checksum(header_bytes):
            raise ValueError("its header does not match its data")
        _check_spaces(header, empty_buffer, file)
        if member == _PICKLE_MEMBER:
            _check_pickle_size(stream, file)
            return _convert_pickled_buffer(pickle.load(stream), empty_buffer, file)
        if not is_compact_buffer(empty_buffer):
            raise MismatchError(f"{file} holds no {type(empty_buffer).__name__}: load it without replay_buffer_class.")
        _fill_buffer(stream, empty_buffer, layout, file)
        if stream.read(1):
            raise ValueError(f"its data continues after {layout.step_count} steps")
        return empty_buffer


def _fill_buffer(stream: IO[bytes], buffer: CompactReplayBuffer, layout: ChunkLayout, file: File) -> None:
    is_grown = layout.step_count > buffer.buffer_size
    # A size that only the file asks for must not be able to exhaust the memory.
    max_bytes = get_memory_limit() // (2 if is_grown else 1)
    _reset_buffer(buffer, layout.step_count)

    def check_size() -> None:
        if (required_bytes := buffer.estimate_full_bytes()) > max_bytes:
            capacity = buffer.buffer_size * buffer.n_envs
            advice = f"If the file is intact, pass buffer_size={capacity}." if is_grown else "Lower buffer_size."
            raise _LimitError(
                f"A replay buffer of {capacity:,} transitions like those in {file} needs "
                f"{required_bytes / 1e9:.1f} GB, and the limit is {max_bytes / 1e9:.1f} GB. {advice}"
            )

    check_size()
    for _ in read_chunks(stream, buffer, layout):
        check_size()


def _reset_buffer(buffer: CompactReplayBuffer, min_step_count: int) -> None:
    buffer.buffer_size = max(buffer.buffer_size, min_step_count)
    # Drops any column that a subclass's constructor has allocated at the former size.
    CompactReplayBuffer.reset(buffer)


def _check_pickle_size(stream: IO[bytes], file: File) -> None:
    """Decompress the rest of ``stream`` without keeping it, which also verifies its checksum, and rewind."""
    start, memory_limit = stream.tell(), get_memory_limit()
    while stream.read(_READ_SIZE):
        if stream.tell() > memory_limit:
            raise _LimitError(f"The replay buffer in {file} exceeds the memory limit of {memory_limit / 1e9:.1f} GB.")
    stream.seek(start)


def _convert_pickled_buffer(source: object, empty_buffer: ReplayBuffer, file: File) -> ReplayBuffer:
    if not isinstance(source, ReplayBuffer):
        raise TypeError(f"it holds a {type(source).__name__}")
    _check_spaces(_describe_spaces(source), empty_buffer, file)
    if not is_compact_buffer(empty_buffer):
        return source
    if type(source) in SB3_BUFFER_CLASSES:
        if source.rewards.shape != (source.buffer_size, source.n_envs) or not 0 <= source.pos < source.buffer_size:
            raise ValueError("its position or size does not match its arrays")
        _reset_buffer(empty_buffer, source.size())
        copy_sb3_transitions(source, empty_buffer)
        return empty_buffer
    if _get_chunked_buffer(source) is None:
        return source
    # A pickled CompactReplayBuffer takes the model's settings the same way as a saved one.
    with ZipFile(io.BytesIO(), "w") as archive:
        write_buffer(archive, source, "")
        return _read_archive(archive, empty_buffer, file)


def _get_chunked_buffer(buffer: ReplayBuffer) -> CompactReplayBuffer | None:
    """``buffer``, if the chunks hold all of its data. They do not if a subclass has columns of its own."""
    if not is_compact_buffer(buffer):
        return None
    for name in vars(buffer).keys() - COLUMN_NAMES - {"_unfinished"}:
        for value in get_leaves(vars(buffer)[name]):
            if isinstance(value, np.ndarray | th.Tensor) and value.shape[:1] == (buffer.buffer_size,):
                return None
    return buffer


def _describe_spaces(buffer: ReplayBuffer) -> dict[str, object]:
    """What a model must have in common with a buffer to use it."""
    action_space = buffer.action_space
    actions: object = str(action_space)
    if isinstance(action_space, spaces.Discrete):
        actions = [int(action_space.start), int(action_space.start) + int(action_space.n) - 1]
    observations = map_leaves(lambda space: f"{space.dtype}{list(space.shape)}", buffer.observation_space)
    return {"n_envs": buffer.n_envs, "observations": observations, "actions": actions}


def _check_spaces(saved: dict[str, object], buffer: ReplayBuffer, file: File) -> None:
    for name, value in _describe_spaces(buffer).items():
        if saved[name] != value:
            raise MismatchError(
                f"The replay buffer in {file} has {name}={saved[name]}, but this model has {name}={value}."
            )


def _parse_layout(header: dict[str, Any]) -> ChunkLayout:
    version, step_count, largest_error = header["version"], header["steps"], header.get("largest_error")
    if type(version) is not int or version < 1:
        raise ValueError(f"version must be an integer >= 1, got {version!r}")
    if type(step_count) is not int or not 0 <= step_count <= _MAX_STEP_COUNT:
        raise ValueError(f"steps must be an integer from 0 to {_MAX_STEP_COUNT}, got {step_count!r}")
    if largest_error is not None and not 0 <= largest_error <= float(np.finfo(np.float32).max):
        raise ValueError(f"largest_error must be a finite float32 >= 0, got {largest_error!r}")
    keys = list(header["observations"]) if isinstance(header["observations"], dict) else None
    return ChunkLayout(version, step_count, keys, largest_error, version > 1 and header.get("action_masks") is True)


def _compute_checksum(header_bytes: bytes) -> bytes:
    return zlib.crc32(header_bytes).to_bytes(4, "little")


def _read_header(archive: ZipFile) -> bytes:
    with _open_member(archive, _HEADER_MEMBER) as stream:
        header_bytes = stream.read(_MAX_HEADER_BYTES + 1)
    if len(header_bytes) > _MAX_HEADER_BYTES:
        raise ValueError(f"its header exceeds {_MAX_HEADER_BYTES} bytes")
    return header_bytes


def _open_member(archive: ZipFile, name: str) -> IO[bytes]:
    # For some other methods, zipfile does not bound the output of one read.
    if archive.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise ValueError(f"{name} is neither stored nor deflated")
    return archive.open(name)


@contextmanager
def _open_compressor(archive: ZipFile, name: str) -> Iterator[IO[bytes]]:
    # The upper bound is 0 if libzstd was built without threads.
    thread_count = min(os.cpu_count() or 1, _MAX_COMPRESSION_THREADS, CompressionParameter.nb_workers.bounds()[1])
    options: dict[int, int] = {
        CompressionParameter.compression_level: 1,
        CompressionParameter.checksum_flag: 1,
        CompressionParameter.nb_workers: thread_count,
    }
    with archive.open(name, "w", force_zip64=True) as member, ZstdFile(member, "w", options=options) as stream:
        yield cast(IO[bytes], stream)
