"""Reads and validates a model archive before any of its content is used."""

import json
import pickle
import re
import sys
import zlib
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import SEEK_END
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from sb3_dueling.files import File, open_for_reading

FORMAT_VERSION = 2
CHECKPOINT_NAME = "checkpoint.zip"

_REPLAY_PREFIX = "replay/"
_STATE_MEMBERS = ("policy.pth", "policy.optimizer.pth")
_PICKLED_ATTRIBUTES = ("policy_class", "observation_space", "action_space")
_PICKLE_KEY = ":serialized:"
# The inclusive bounds of the counters. `load` allocates memory for each of n_envs.
_COUNT_BOUNDS = {"n_envs": (1, 1 << 20)} | dict.fromkeys(
    ("num_timesteps", "_lifetime_steps", "_n_calls", "_n_updates", "_episode_num"), (0, sys.maxsize)
)
_CHUNK_BYTES = 1 << 20
# SB3 stores members uncompressed. These bounds admit an archive that a zip tool has deflated, but no zip bomb.
_MAX_EXPANSION_RATIO = 100
_EXPANSION_ALLOWANCE_BYTES = 64 << 20
# RuntimeError covers zipfile's encryption and version errors and json's RecursionError; OSError, a negative offset.
_CORRUPTION_ERRORS = (BadZipFile, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError, zlib.error)


def read_saved_attributes(file: File, allow_foreign: bool = False) -> dict[str, Any]:
    """
    Return the JSON attributes of a model archive, without unpickling any, or raise ``ValueError``.

    :param file: The path or stream of the archive
    :param allow_foreign: Whether to accept the archive of another SB3 algorithm
    """
    with _open_archive(file) as archive:
        attributes = json.loads(archive.read("data").decode())
        if not isinstance(attributes, dict):
            raise ValueError("data is not a JSON object")
        version = attributes.get("sb3_dueling_format")
        if version is not None and (type(version) is not int or version < 1):
            raise ValueError(f"sb3_dueling_format must be an integer >= 1, got {version!r:.40}")
        if version is None or version <= FORMAT_VERSION:
            _check_pickles(attributes)
            _check_counts(attributes)
            for name in () if version is None or allow_foreign else _STATE_MEMBERS:
                archive.getinfo(name)
    if version is None and not allow_foreign:
        module = attributes["policy_class"].get("__module__", "an unknown module")
        remedy = "convert it with DuelingDoubleDQN.from_dqn, or " if module == "stable_baselines3.dqn.policies" else ""
        raise ValueError(
            f"{file} was saved by another algorithm (its policy is from {module}): {remedy}load it with that class."
        )
    if version is not None and version > FORMAT_VERSION:
        raise ValueError(f"{file} has model format {version}: upgrade sb3-dueling to read it.")
    return attributes


def verify_checksums(file: File) -> None:
    """
    Raise ``ValueError`` unless every member but those of the replay buffer matches its CRC.

    ``torch.load`` seeks within a member, which disables the check that ``zipfile`` would make.
    """
    with _open_archive(file) as archive:
        for member in _get_model_members(archive):
            with archive.open(member) as stream:
                byte_count = sum(map(len, iter(lambda: stream.read(_CHUNK_BYTES), b"")))
            if byte_count != member.file_size:
                raise ValueError(f"{member.filename} has {byte_count} bytes, but declares {member.file_size}")


def check_bytecode_version(file: File, attributes: Mapping[str, Any]) -> None:
    """
    Raise ``ValueError`` if one of ``attributes`` holds bytecode of another Python version.

    SB3 pickles the functions and classes of a script as bytecode, which crashes any other version of the interpreter.
    """
    names = [name for name, pickled in _decode_pickles(attributes).items() if b"CodeType" in pickled]
    if not names:
        return
    with _open_archive(file) as archive:
        (version,) = re.findall(r"- Python: (\d+\.\d+)", archive.read("system_info.txt").decode())
    if version != f"{sys.version_info.major}.{sys.version_info.minor}":
        replacements = ", ".join(f"{name}=..." for name in names)
        raise ValueError(
            f"{file} holds bytecode that only Python {version} can run. Pass the objects again, as in "
            f"load(..., custom_objects=dict({replacements})), and save the model."
        )


@contextmanager
def _open_archive(file: File) -> Iterator[ZipFile]:
    """Open the archive and validate its directory. An error in the block is reported as corruption of ``file``."""
    with open_for_reading(file) as stream:
        try:
            archive_bytes = stream.seek(0, SEEK_END)
            with ZipFile(stream) as archive:
                _check_directory(archive, archive_bytes)
                yield archive
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{file} is truncated, corrupt or not a model archive ({error}).") from error


def _get_model_members(archive: ZipFile) -> list[ZipInfo]:
    return [member for member in archive.infolist() if not member.filename.startswith(_REPLAY_PREFIX)]


def _check_directory(archive: ZipFile, archive_bytes: int) -> None:
    if duplicates := [name for name, count in Counter(archive.namelist()).items() if count > 1]:
        raise ValueError(f"{duplicates[0]} occurs more than once")
    members = _get_model_members(archive)
    for member in members:
        # zipfile bounds the output of no other decompressor.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise ValueError(f"{member.filename} has compression method {member.compress_type}")
    stored_bytes = sum(member.compress_size for member in members)
    expanded_bytes = sum(member.file_size for member in members)
    if (
        stored_bytes > archive_bytes
        or expanded_bytes > _EXPANSION_ALLOWANCE_BYTES + _MAX_EXPANSION_RATIO * stored_bytes
    ):
        raise ValueError(f"its {archive_bytes} bytes declare {stored_bytes} stored and {expanded_bytes} expanded bytes")


def _check_pickles(attributes: Mapping[str, Any]) -> None:
    pickles = _decode_pickles(attributes)
    for name in _PICKLED_ATTRIBUTES:
        if not pickles.get(name, b"").startswith(pickle.PROTO):
            raise ValueError(f"data has no pickled {name}")


def _check_counts(attributes: Mapping[str, Any]) -> None:
    for name, (low, high) in _COUNT_BOUNDS.items():
        count = attributes.get(name, low)
        # A NumPy integer is pickled, and a script may assign a float to a counter.
        is_pickled = isinstance(count, dict) and str(count.get(":type:")).startswith("<class 'numpy.")
        number_types = (int,) if name == "n_envs" else (int, float)
        if not (is_pickled or (type(count) in number_types and low <= count <= high)):
            raise ValueError(f"{name} must be an integer in [{low}, {high}], got {count!r:.40}")


def _decode_pickles(attributes: Mapping[str, Any]) -> dict[str, bytes]:
    pickles = {}
    for name, value in attributes.items():
        if isinstance(value, dict) and _PICKLE_KEY in value:
            if not isinstance(value[_PICKLE_KEY], str):
                raise ValueError(f"the pickle of {name} is not a string")
            pickles[name] = b64decode(value[_PICKLE_KEY], validate=True)
    return pickles
