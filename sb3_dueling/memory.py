"""The memory limit of this process."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS_DIRECTORY = Path("/proc/self")


def get_memory_limit() -> int:
    """The smallest of physical memory, the limits of the process's cgroup and its ancestors, and ``RLIMIT_AS``."""
    limits = [psutil.virtual_memory().total]
    # Other systems have no cgroups, and a sandbox may hide them.
    with suppress(OSError):
        for path in _find_cgroup_limit_files():
            # The root cgroup has no limit file, and an unlimited one holds "max".
            with suppress(OSError, ValueError):
                limits.append(int(path.read_text()))
    if sys.platform != "win32":
        import resource

        soft_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if soft_limit != resource.RLIM_INFINITY:
            limits.append(soft_limit)
    return min(limits)


def _find_cgroup_limit_files() -> Iterator[Path]:
    """The memory limit file of each cgroup, v1 or v2, from the process's own up to the root of each mount."""
    cgroups = {}
    for line in (_PROCESS_DIRECTORY / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        cgroups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in (_PROCESS_DIRECTORY / "mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        mount_root, mount_point, file_system, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if file_system == "cgroup2":
            cgroup, file_name = cgroups.get(""), "memory.max"
        elif file_system == "cgroup" and "memory" in options.split(","):
            cgroup, file_name = cgroups.get("memory"), "memory.limit_in_bytes"
        else:
            continue
        yield mount_point / file_name
        # A container mounts its own subtree, while /proc/self/cgroup may give the host's path.
        if cgroup is not None and cgroup.is_relative_to(mount_root):
            relative_path = cgroup.relative_to(mount_root)
            yield from (mount_point / path / file_name for path in (relative_path, *relative_path.parents))
