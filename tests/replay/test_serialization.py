import io
import json
import pickle
import tracemalloc
import zlib
from compression import zstd
from functools import cache
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_helpers import (
    IMAGE_SPACE,
    SPACES,
    assert_same_content,
    fill_buffer,
    generate_steps,
    load_buffer,
    make_buffer,
    save_buffer,
)
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_dueling.replay import CompactReplayBuffer
from sb3_dueling.replay.buffer import get_chronological_positions
from sb3_dueling.replay.serialization import MismatchError, read_checkpoint_id

FIXTURES = Path(__file__).parents[1] / "fixtures"
HEADER, DATA = "replay/header.json", "replay/data.zst"


@pytest.mark.parametrize("step_count", [0, 20, 400])
@pytest.mark.parametrize("space", SPACES)
def test_loaded_buffer_equals_saved_buffer(space, step_count):
    options = {"size": 600, "n_steps": 3, "priority_exponent": 0.5}
    saved = fill_buffer(make_buffer(space, **options), step_count, with_masks=True)
    loaded = load_buffer(save_buffer(saved), make_buffer(space, **options))
    assert loaded.size() == min(step_count, 300)
    assert_same_content(loaded, saved)


def test_loaded_buffer_continues_and_frees_loaded_frames():
    saved = fill_buffer(make_buffer(size=300), 200)
    loaded = load_buffer(save_buffer(saved), make_buffer(size=300))
    assert_same_content(fill_buffer(loaded, 100, seed=1), fill_buffer(saved, 100, seed=1))
    frame_counts = [fill_buffer(buffer, 50, seed=2).observations.pool.frame_count for buffer in (loaded, saved)]
    assert frame_counts[0] == frame_counts[1]


@pytest.mark.parametrize("serialize", [save_buffer, pickle.dumps])
def test_smaller_buffer_grows_and_keeps_its_settings(serialize):
    saved = fill_buffer(make_buffer(size=100), 50)
    loaded = load_buffer(serialize(saved), make_buffer(size=10, priority_exponent=0.5))
    th.testing.assert_close(loaded.transitions(np.arange(100))._asdict(), saved.transitions(np.arange(100))._asdict())
    assert loaded.priorities.errors.tolist() == [1] * 100


def test_loaded_timeouts_follow_handle_timeout_termination():
    saved = fill_buffer(make_buffer("vector", 200), 100)
    loaded = load_buffer(save_buffer(saved), make_buffer("vector", 200, handle_timeout_termination=False))
    assert saved.timeouts.any()
    np.testing.assert_array_equal(loaded.transitions(np.arange(200)).dones.ravel(), saved.dones.ravel())


@pytest.mark.parametrize(
    ("buffer_class", "serialize"), [(CompactReplayBuffer, save_buffer), (DictReplayBuffer, pickle.dumps)]
)
def test_dict_observations_are_matched_by_key(buffer_class, serialize):
    entries = [("a", SPACES["vector"]), ("b", SPACES["vector"]), ("c", IMAGE_SPACE), ("d", IMAGE_SPACE)]
    saved = fill_buffer(make_buffer(spaces.Dict(entries), buffer_class=buffer_class), 20)
    loaded = load_buffer(serialize(saved), make_buffer(spaces.Dict(entries[::-1])))
    assert list(loaded.observations) == ["d", "c", "b", "a"]
    for key in "abcd":
        np.testing.assert_array_equal(loaded.observations[key], saved.observations[key])


def test_column_replaced_by_array_is_saved():
    saved = fill_buffer(make_buffer(), 25)
    saved.observations = saved.observations // 2
    assert_same_content(load_buffer(save_buffer(saved), make_buffer()), saved)


class LabeledBuffer(CompactReplayBuffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.labels = np.zeros((self.buffer_size, self.n_envs))


def test_columns_of_subclass_are_saved():
    saved = fill_buffer(make_buffer(buffer_class=LabeledBuffer), 25)
    saved.labels[:] = saved.rewards
    loaded = load_buffer(save_buffer(saved), make_buffer(buffer_class=LabeledBuffer))
    np.testing.assert_array_equal(loaded.labels, loaded.rewards)
    assert_same_content(loaded, saved)


@pytest.mark.parametrize("serialize", [save_buffer, pickle.dumps])
@pytest.mark.parametrize("space", ["vector", "image"])
@pytest.mark.parametrize("optimize", [False, True])
def test_sb3_buffer_loads(space, optimize, serialize):
    options = {"optimize_memory_usage": optimize, "handle_timeout_termination": not optimize}
    saved = fill_buffer(make_buffer(space, 60, buffer_class=ReplayBuffer, **options), 40)
    loaded, positions = load_buffer(serialize(saved), make_buffer(space)), get_chronological_positions(saved)[optimize:]
    assert (type(loaded), loaded.size()) == (CompactReplayBuffer, len(positions))
    for name in ("observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(loaded, name)[: len(positions)], getattr(saved, name)[positions])


def test_windows_end_at_resets_in_sb3_buffer():
    saved = make_buffer(spaces.Box(0, 9, (1,)), n_envs=1, buffer_class=ReplayBuffer)
    for step in [0, 1, 2, 3] * 2:
        saved.add([step], [step + 1], np.array(0), step + 1, False, [{}])
    loaded = load_buffer(pickle.dumps(saved), make_buffer(saved.observation_space, n_envs=1, n_steps=3, gamma=1))
    assert loaded.transitions(np.arange(8)).rewards.ravel().tolist() == [6, 9, 7, 4] * 2


def test_file_size_follows_fill():
    sizes = [len(save_buffer(fill_buffer(make_buffer(size=10**6), step_count))) for step_count in (20, 200)]
    assert 5 * sizes[0] < sizes[1] < 400 * 256


@pytest.mark.parametrize("serialize", [save_buffer, pickle.dumps])
@pytest.mark.parametrize(("options", "cause"), [({"n_envs": 1}, "n_envs=2"), ({"space": "vector"}, "observations=")])
def test_other_spaces_raise_mismatch_error(serialize, options, cause):
    with pytest.raises(MismatchError, match=rf"saved\.pkl has {cause}"):
        load_buffer(serialize(fill_buffer(make_buffer(), 2)), make_buffer(**options))


def test_checkpoint_id_is_none_without_readable_header():
    Path("buffer.pkl").write_bytes(save_buffer(make_buffer()))
    Path("truncated.pkl").write_bytes(save_buffer(make_buffer())[:-30])
    assert [read_checkpoint_id(f"{name}.pkl") for name in ("buffer", "truncated", "missing")] == ["run:7", None, None]


def make_empty_buffer(version):
    if version == 2:
        return make_buffer("dict", 600, priority_exponent=0.5)
    entries = {"image": spaces.Box(0, 255, (1, 36, 36), np.uint8), "vector": spaces.Box(0, 255, (2,))}
    space = spaces.Dict(**entries, kind=spaces.Discrete(3, start=2))
    return CompactReplayBuffer(400, space, spaces.Discrete(3), "cpu", 2, n_steps=3, priority_exponent=0.5)


@cache
def get_saved_file(version):
    """The bytes of a file of that format, and the buffer in it."""
    if version == 1:
        data = (FIXTURES / "format1_buffer.pkl").read_bytes()
        return data, load_buffer(data, make_empty_buffer(1))
    buffer = fill_buffer(make_empty_buffer(2), 130, with_masks=True)
    return save_buffer(buffer), buffer


def test_format_1_loads():
    expected, buffer = np.load(FIXTURES / "format1_expected.npz"), get_saved_file(1)[1]
    samples = buffer.transitions(np.arange(48))
    np.testing.assert_array_equal(samples.next_observations["image"], expected["images"])
    np.testing.assert_allclose(samples.rewards, expected["returns"], rtol=1e-6)
    np.testing.assert_array_equal(buffer.priorities.errors[:48], expected["errors"])


def test_format_2_loads():
    """Never save this fixture again."""
    expected = make_buffer("dict", 260, 1)
    for step, arguments in enumerate(generate_steps(SPACES["dict"], 1, 260)):
        expected.add(*arguments)
        expected.add_action_masks(np.arange(9)[None] != step % 9, np.arange(9)[None] != step % 7)
    data = Path(__file__).with_name("format2_buffer.pkl").read_bytes()
    assert_same_content(load_buffer(data, make_buffer("dict", 260, 1)), expected)


def rewrite_archive(version, header_changes=None, edit_data=None, method=ZIP_STORED):
    """Edit the header or the decompressed data, and make every checksum of the zip and of Zstandard valid."""
    with ZipFile(io.BytesIO(get_saved_file(version)[0])) as archive:
        header, data = json.loads(archive.read(HEADER)) | (header_changes or {}), archive.read(DATA)
    header_bytes = json.dumps({name: value for name, value in header.items() if value is not ...}).encode()
    if edit_data is not None:
        data = zstd.compress(edit_data(bytearray(zstd.decompress(data)), header_bytes), 1)
    stream = io.BytesIO()
    with ZipFile(stream, "w", method) as archive:
        archive.writestr(HEADER, header_bytes)
        archive.writestr(DATA, data)
    return stream.getvalue()


def try_load(data, version):
    try:
        return load_buffer(data, make_empty_buffer(version))
    except ValueError as error:
        assert "saved.pkl" in str(error)
        return None


def assert_saved_content_or_error(data, version):
    if (loaded := try_load(data, version)) is not None:
        assert_same_content(loaded, get_saved_file(version)[1])


VERSIONS = st.sampled_from([1, 2])
# Negative offsets reach the header and the zip's directory.
OFFSETS = st.one_of(st.integers(-450, 100), st.integers(0, 10**6))


@settings(max_examples=250)
@given(VERSIONS, st.lists(st.tuples(OFFSETS, st.integers(0, 7)), min_size=1, max_size=2))
def test_bit_flips_give_saved_content_or_error(version, flips):
    data = bytearray(get_saved_file(version)[0])
    for offset, bit in flips:
        data[offset % len(data)] ^= 1 << bit
    assert_saved_content_or_error(data, version)


@given(VERSIONS, OFFSETS)
def test_truncated_file_raises(version, offset):
    data = get_saved_file(version)[0]
    assert try_load(data[: offset % len(data)], version) is None


@settings(max_examples=200)
@given(
    VERSIONS,
    st.sampled_from(
        ["version", "steps", "stamp", "n_envs", "observations", "actions", "largest_error", "action_masks"]
    ),
    st.one_of(st.sampled_from([..., None, True, "2", [], {}, 10**9, 10**30]), st.integers(-5, 300), st.floats()),
)
def test_header_edits_give_saved_content_or_error(version, name, value):
    data = rewrite_archive(version, {name: value})
    if (version, name) != (1, "largest_error"):
        assert_saved_content_or_error(data, version)
    elif (loaded := try_load(data, version)) is not None:
        # Format 1 has no checksum of its header, and any finite bound of the TD errors is a valid value.
        np.testing.assert_array_equal(loaded.priorities.errors, get_saved_file(1)[1].priorities.errors)
        assert loaded.priorities.errors.max() <= np.float32(loaded.priorities.largest_error) < np.inf


@given(VERSIONS, st.integers(0, 10**6), st.sampled_from([b"\xff" * 4, b"\0" * 4, b"\x80", b""]))
def test_data_edits_with_valid_checksums_give_readable_buffer_or_error(version, offset, replacement):
    def edit_data(data, _):
        start = offset % len(data)
        data[start : start + (len(replacement) or 1)] = replacement
        return data

    if (loaded := try_load(rewrite_archive(version, edit_data=edit_data), version)) is not None:
        expected_images = get_saved_file(version)[1].observations["image"]
        assert np.asarray(loaded.observations["image"]).shape == expected_images.shape


def forge_checksum(data, header_bytes):
    return zlib.crc32(header_bytes).to_bytes(4, "little") + data[4:]


@pytest.mark.parametrize(
    ("version", "header_changes", "edit_data", "message"),
    [
        (1, {"steps": 10**9}, None, "needs .* GB"),
        (1, {"steps": 20}, None, "corrupt"),
        (1, {"steps": -5}, None, "steps must be"),
        (2, {"steps": 10**9}, forge_checksum, "needs .* GB"),
        (2, {"steps": 131}, forge_checksum, "corrupt"),
        (2, {"version": 3}, None, "upgrade sb3-dueling"),
        (2, {"padding": " " * 2**21}, None, "header exceeds"),
        (2, {}, lambda data, _: data + bytes(2**26), "continues after 130 steps"),
        (2, {}, lambda data, _: data[:4] + b"\xff" * 4 + data[8:], "larger than a frame"),
        # The first frame number follows 48 transitions of 57 bytes.
        (1, {}, lambda data, _: data[: 48 * 57] + b"\xff" * 4 + data[48 * 57 + 4 :], "frame numbers"),
    ],
)
def test_false_counts_raise_in_bounded_memory(version, header_changes, edit_data, message):
    data = rewrite_archive(version, header_changes, edit_data)
    tracemalloc.start()
    with pytest.raises(ValueError, match=rf"saved\.pkl.*{message}"):
        load_buffer(data, make_empty_buffer(version))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**7


def test_file_cannot_grow_buffer_past_half_of_memory_limit(monkeypatch):
    data = save_buffer(fill_buffer(make_buffer(size=600), 300))
    monkeypatch.setattr("sb3_dueling.replay.serialization.get_memory_limit", lambda: 250_000)
    with pytest.raises(ValueError, match=r"saved\.pkl.*pass buffer_size=600"):
        load_buffer(data, make_buffer())
    assert load_buffer(data, make_buffer(size=600)).size() == 300


def test_pickle_larger_than_memory_limit_raises(monkeypatch):
    data = save_buffer(make_buffer(size=4000, buffer_class=ReplayBuffer))
    monkeypatch.setattr("sb3_dueling.replay.serialization.get_memory_limit", lambda: 10**6)
    with pytest.raises(ValueError, match=r"saved\.pkl exceeds the memory limit"):
        load_buffer(data, make_buffer(buffer_class=ReplayBuffer))


def test_corrupt_pickle_member_is_not_unpickled(monkeypatch):
    data = bytearray(save_buffer(fill_buffer(make_buffer(buffer_class=ReplayBuffer), 20)))
    data[len(data) // 2] ^= 1
    monkeypatch.setattr(pickle, "load", lambda stream: pytest.fail("pickle.load was called"))
    with pytest.raises(ValueError, match=r"saved\.pkl.*CRC"):
        load_buffer(data, make_buffer())


@pytest.mark.parametrize("data", [b"", b"text", pickle.dumps([1]), pickle.dumps(make_buffer())[:200]], ids=len)
def test_other_content_raises(data):
    with pytest.raises(ValueError, match=r"saved\.pkl is truncated, corrupt or not a replay buffer"):
        load_buffer(data, make_buffer())


def test_members_may_be_deflated_but_not_compressed_without_bound():
    assert_same_content(try_load(rewrite_archive(2, method=ZIP_DEFLATED), 2), get_saved_file(2)[1])
    assert try_load(rewrite_archive(2, method=ZIP_BZIP2), 2) is None
