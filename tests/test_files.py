import io
import os
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

import pytest
from helpers import make_model
from stable_baselines3.common.save_util import open_path

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.files import atomic_write, remove_partial_writes, resolve_load_path


def write(file, content=b"new"):
    with atomic_write(file, ".zip") as stream:
        stream.write(content)


def list_files(directory="."):
    return {str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def existing_path():
    Path("model.zip").write_bytes(b"old")
    return Path("model.zip")


@pytest.mark.parametrize(
    "name",
    ["model", "model.zip", "lr_0.001", "model.", ".hidden", "a/b/model", "[x]*", "m" * 251, "é" * 125, "run", "run.1"],
    ids=lambda name: name[:12],
)
def test_saved_name_matches_sb3(name):
    for directory in ("actual/run", "actual/run.1", "expected/run", "expected/run.1"):
        Path(directory).mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        open_path(f"expected/{name}", "w", suffix="zip").close()
        write(f"actual/{name}")
    assert list_files("actual") == list_files("expected") != set()


@pytest.mark.parametrize(
    "name", ["model", "lr_0.001", "m" * 251, PurePath("a/model"), "run"], ids=lambda n: str(n)[:12]
)
def test_model_loads_from_the_name_it_was_saved_under(name):
    Path("run").mkdir()
    make_model(gamma=0.5).save(name)
    assert DuelingDoubleDQN.load(name).gamma == 0.5


@pytest.mark.parametrize("name", ["lr_0.001", "model.zip"])
def test_load_path_gets_suffix_as_in_sb3(name):
    Path(f"{name}.zip").touch()
    with open_path(name, "r", suffix="zip") as expected:
        assert resolve_load_path(name, ".zip") == Path(expected.name)


def test_failed_write_keeps_previous_content(existing_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(existing_path) as stream:
        stream.write(b"partial")
        raise KeyboardInterrupt
    assert (existing_path.read_bytes(), list_files()) == (b"old", {"model.zip"})


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_mode_applies_during_and_after_write(existing_path, mode):
    existing_path.chmod(mode)
    with atomic_write(existing_path) as stream:
        assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == mode
    assert stat.S_IMODE(existing_path.stat().st_mode) == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can change a file's owner.")
def test_owner_is_kept(existing_path):
    os.chown(existing_path, 1234, 5678)
    write(existing_path)
    assert (existing_path.stat().st_uid, existing_path.stat().st_gid) == (1234, 5678)


def test_read_only_file_is_not_replaced(existing_path):
    existing_path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"model\.zip"):
        write(existing_path)
    assert existing_path.read_bytes() == b"old"


def test_symbolic_link_is_followed(existing_path):
    Path("link.zip").symlink_to(existing_path)
    write("link")
    assert Path("link.zip").is_symlink() and existing_path.read_bytes() == b"new"


@pytest.mark.parametrize("name", ["pipe", "pipe.zip"])
def test_checkpoint_is_streamed_to_fifo(name):
    os.mkfifo(name)
    with ThreadPoolExecutor(1) as executor:
        content = executor.submit(Path(name).read_bytes)
        make_model(gamma=0.5).save_checkpoint(name)
    assert Path(name).is_fifo()
    assert DuelingDoubleDQN.load(io.BytesIO(content.result())).gamma == 0.5


def test_stream_is_written_and_left_open():
    stream = io.BytesIO()
    write(stream)
    assert stream.getvalue() == b"new"


@pytest.mark.parametrize("name", ["[a].zip", "m" * 250 + ".zip"], ids=["short", "long"])
def test_partial_writes_of_only_the_given_path_are_removed(name):
    with atomic_write(f"{name}x"):
        other_files = list_files()
        with pytest.raises(FileNotFoundError), atomic_write(name):
            remove_partial_writes(Path(name))
            assert list_files() == other_files
