"""setuptools, plus the startup files that register sb3-dueling with the RL Zoo.

They must be at the top of site-packages, and setuptools drops such files from editable installs.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (the hooks that are not overridden)
from wheel.wheelfile import WheelFile

HOOK_MODULE = "_sb3_dueling_hook"
STARTUP_FILES = {
    f"{HOOK_MODULE}.py": Path(__file__).with_name(f"{HOOK_MODULE}.py").read_bytes(),
    "sb3_dueling.pth": f"import {HOOK_MODULE}; {HOOK_MODULE}.install()\n".encode(),
    # PEP 829's replacement for import lines in .pth files
    "sb3_dueling.start": f"{HOOK_MODULE}:install\n".encode(),
}


def _build_with_startup_files(build: Callable[..., str], wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    with TemporaryDirectory() as build_directory:
        name = build(build_directory, *args, **kwargs)
        with WheelFile(Path(build_directory, name)) as original, WheelFile(Path(wheel_directory, name), "w") as wheel:
            for path, content in STARTUP_FILES.items():
                wheel.writestr(path, content)
            for member in original.infolist():
                if member.filename != original.record_path:
                    wheel.writestr(member, original.read(member))
    return name


def build_wheel(*args: Any, **kwargs: Any) -> str:
    return _build_with_startup_files(build_meta.build_wheel, *args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    return _build_with_startup_files(build_meta.build_editable, *args, **kwargs)
