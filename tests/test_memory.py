import sys
from types import SimpleNamespace

import pytest

from sb3_dueling import memory
from sb3_dueling.memory import get_memory_limit

resource = pytest.importorskip("resource")
PHYSICAL_MEMORY = 16_000
V1_MOUNT, V2_MOUNT = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.fixture(autouse=True)
def use_fake_system(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=PHYSICAL_MEMORY))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)


def test_limit_is_physical_memory_without_cgroups():
    assert get_memory_limit() == PHYSICAL_MEMORY


def test_soft_address_space_limit_applies(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_AS: (3000, 9000)}.get)
    assert get_memory_limit() == 3000


@pytest.mark.parametrize(
    ("cgroup", "mount_root", "mount", "files", "expected"),
    [
        ("0::/job/step", "/", V2_MOUNT, {"job/step/memory.max": 2000, "job/memory.max": "max"}, 2000),
        ("0::/job/step", "/", V2_MOUNT, {"job/step/memory.max": "max", "job/memory.max": 3000}, 3000),
        ("0::/job", "/", V2_MOUNT, {"job/memory.max": "max", "other/memory.max": 1000}, PHYSICAL_MEMORY),
        ("0::/", "/", V2_MOUNT, {"memory.max": 4000}, 4000),
        ("4:memory:/job/step", "/", V1_MOUNT, {"job/memory.limit_in_bytes": 5000}, 5000),
        ("4:memory:/job", "/", V1_MOUNT, {"job/memory.limit_in_bytes": sys.maxsize}, PHYSICAL_MEMORY),
        ("4:cpu,memory:/docker/a/job", "/docker/a", V1_MOUNT, {"job/memory.limit_in_bytes": 6000}, 6000),
        ("4:memory:/elsewhere", "/docker/a", V1_MOUNT, {"memory.limit_in_bytes": 7000}, 7000),
    ],
    ids=["v2", "v2 ancestor", "v2 sibling", "v2 namespace", "v1 ancestor", "v1 unlimited", "v1 subtree", "v1 root"],
)
def test_cgroup_limit_applies(tmp_path, cgroup, mount_root, mount, files, expected):
    mount_point = tmp_path / "mount"
    for name, content in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{content}\n")
    (tmp_path / "cgroup").write_text(f"9:name=systemd:/\n{cgroup}\n")
    mounts = ["20 1 8:1 / / rw - ext4 /dev/sda1 rw", f"40 20 0:36 {mount_root} {mount_point} rw shared:9 - {mount}"]
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    assert get_memory_limit() == expected
