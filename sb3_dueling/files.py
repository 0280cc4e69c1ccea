"""Resolves paths as SB3 does, and writes files so that a crash or a full disk leaves the previous content intact."""

import errno
import glob
import hashlib
import io
import os
import stat
import threading
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile

File = str | os.PathLike[str] | io.BufferedIOBase

_SYNC_INTERVAL_SECONDS = 0.003
_MAX_PREFIX_BYTES = 64


def resolve_load_path(file: File, suffix: str) -> Path | io.BufferedIOBase:
    """Return the path that SB3 would read, which appends ``suffix`` to a name that does not exist, or the stream."""
    if not isinstance(file, str | os.PathLike):
        return file
    path, suffixed_path = Path(file), Path(f"{Path(file)}{suffix}")
    if path.exists() and not path.is_dir():
        return path
    # With neither present, the error names the file that `atomic_write` would have written.
    return suffixed_path if suffixed_path.exists() or not path.suffix else path


@contextmanager
def open_for_reading(file: File) -> Iterator[io.BufferedIOBase]:
    """Open a path, or yield a stream and restore its position afterwards."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            yield stream
        return
    position = file.tell()
    try:
        yield file
    finally:
        file.seek(position)


@contextmanager
def atomic_write(file: File, suffix: str = "") -> Iterator[io.BufferedIOBase]:
    """
    Open a readable and seekable stream whose content replaces that of ``file`` when the block ends without an error.

    An existing file keeps its mode, owner and symbolic links; a read-only one raises ``PermissionError``.

    :param file: A path, or a stream, which is yielded unchanged
    :param suffix: Appended to a path that has none
    """
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = _resolve_save_path(Path(file), suffix)
    with _replace_file(path.resolve()) if _is_replaceable(path) else _overwrite_file(path) as stream:
        yield stream


def remove_partial_writes(path: Path) -> None:
    """Delete the temporary files that a killed ``atomic_write`` of ``path`` left."""
    path = path.resolve()
    for partial_path in path.parent.glob(f"{glob.escape(_get_partial_prefix(path))}{'?' * 32}.partial"):
        partial_path.unlink(missing_ok=True)


def _resolve_save_path(path: Path, suffix: str) -> Path:
    """Apply the naming rules of SB3's ``open_path``."""
    # A device or a pipe such as /dev/null or /dev/stdout is the destination itself.
    if not path.suffix and not (path.is_char_device() or path.is_fifo()):
        path = Path(f"{path}{suffix}")
    while path.is_dir():
        warnings.warn(f"{path} is a directory, so the file is saved as {path}_2.", stacklevel=1)
        path = Path(f"{path}_2")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _is_replaceable(path: Path) -> bool:
    """Whether a rename can put a regular file at ``path``. Raise ``PermissionError`` if the file there is read-only."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return True
    # The mode is read too, because access() permits everything to root.
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    target = path.resolve()
    return stat.S_ISREG(status.st_mode) and os.access(target.parent, os.W_OK) and not target.is_mount()


def _get_partial_prefix(path: Path) -> str:
    # The name may already be as long as the file system allows, so a long one is replaced by its digest.
    name = os.fsencode(path.name)
    return f".{path.name if len(name) <= _MAX_PREFIX_BYTES else hashlib.sha256(name).hexdigest()}."


@contextmanager
def _replace_file(path: Path) -> Iterator[io.BufferedIOBase]:
    partial_path = path.with_name(f"{_get_partial_prefix(path)}{uuid.uuid4().hex}.partial")
    try:
        with partial_path.open("x+b") as stream:
            _copy_permissions(path, partial_path)
            with _sync_in_background(stream.fileno()):
                yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def _sync_in_background(descriptor: int) -> Iterator[None]:
    """Let the disk work while the content is produced, so that the final ``fsync`` has little left to do."""
    is_finished = threading.Event()

    def sync_repeatedly() -> None:
        while not is_finished.wait(_SYNC_INTERVAL_SECONDS):
            os.fsync(descriptor)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(sync_repeatedly)
        try:
            yield
        finally:
            is_finished.set()
    future.result()  # The system reports a write error only once.


def _copy_permissions(source: Path, destination: Path) -> None:
    if not source.exists():
        return
    status = source.stat()
    if os.name == "posix":
        # Any member may set the group, but only root may set the owner.
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with suppress(PermissionError):  # Raised by file systems without modes, such as FAT.
        destination.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def _overwrite_file(path: Path) -> Iterator[io.BufferedIOBase]:
    """Write in place, for a device, a pipe, a bind-mounted file, or a file in a read-only directory."""
    with TemporaryFile() as stream:
        yield stream
        stream.seek(0)
        with path.open("wb") as destination:
            copyfileobj(stream, destination)
