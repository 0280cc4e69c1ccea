import io
import json
import struct
import warnings
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_STORED, ZipFile

import pytest
import torch as th
from helpers import flatten_weights, make_model
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.serialization.archive import FORMAT_VERSION, read_saved_attributes, verify_checksums

CORRUPT = r"edited\.zip is truncated, corrupt or not a model archive"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda values: (
        st.lists(values, max_size=2) | st.dictionaries(st.sampled_from([":serialized:", "__module__"]), values)
    ),
    max_leaves=3,
)


class SavedModel:
    def __init__(self):
        self.model, stream = make_model(policy_kwargs={"net_arch": [4]}).learn(40), io.BytesIO()
        self.model.save(stream)
        self.content = stream.getvalue()
        with ZipFile(stream) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}
            self.directory_offset = archive.start_dir
            self.header_offsets = [member.header_offset for member in archive.infolist()]

    def edit_attributes(self, **attributes):
        return self.members | {"data": json.dumps(json.loads(self.members["data"]) | attributes)}

    def assert_loads_intact_or_raises(self):
        try:
            loaded = DuelingDoubleDQN.load("edited.zip")
        except ValueError as error:
            assert "edited.zip" in str(error)
        else:
            assert th.equal(flatten_weights(loaded), flatten_weights(self.model))
            assert (loaded.num_timesteps, loaded.observation_space) == (40, self.model.observation_space)
            th.testing.assert_close(*(m.policy.optimizer.state_dict()["state"] for m in (loaded, self.model)))


@pytest.fixture(scope="module")
def saved():
    return SavedModel()


def write_archive(members, compression=ZIP_STORED):
    with ZipFile("edited.zip", "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@settings(max_examples=300)
@given(data=st.data())
def test_bit_flip_loads_intact_or_raises(saved, data):
    content = bytearray(saved.content)
    local_headers = st.builds(int.__add__, st.sampled_from(saved.header_offsets), st.integers(0, 70))
    directory = st.integers(saved.directory_offset, len(content) - 1)
    content[data.draw(st.integers(0, len(content) - 1) | directory | local_headers)] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    Path("edited.zip").write_bytes(content)
    saved.assert_loads_intact_or_raises()


@given(data=st.data())
def test_truncated_archive_raises(saved, data):
    Path("edited.zip").write_bytes(saved.content[: data.draw(st.integers(0, len(saved.content) - 1))])
    with pytest.raises(ValueError, match=r"edited\.zip"):
        DuelingDoubleDQN.load("edited.zip")


@settings(max_examples=150)
@given(
    name=st.sampled_from(["sb3_dueling_format", "policy_class", "observation_space", "action_space", "n_envs"]),
    value=JSON_VALUES,
)
def test_edited_attribute_loads_intact_or_raises(saved, name, value):
    write_archive(saved.edit_attributes(**{name: value}))
    saved.assert_loads_intact_or_raises()


@pytest.mark.parametrize("content", ["", "{", "[]", "null", "{}", b"\xff\xfe", "[" * 10**6], ids=lambda c: repr(c[:4]))
def test_malformed_data_raises(saved, content):
    write_archive(saved.members | {"data": content})
    with pytest.raises(ValueError, match=CORRUPT):
        DuelingDoubleDQN.load("edited.zip")


@pytest.mark.parametrize(
    ("name", "value"), [("n_envs", 10**9), ("n_envs", 0), ("num_timesteps", -5), ("_n_calls", "x")]
)
def test_invalid_count_raises(saved, name, value):
    write_archive(saved.edit_attributes(**{name: value}))
    with pytest.raises(ValueError, match=f"{CORRUPT}.*{name}"):
        DuelingDoubleDQN.load("edited.zip")


@pytest.mark.parametrize("name", ["data", "policy.pth", "policy.optimizer.pth"])
def test_missing_member_raises(saved, name):
    write_archive({key: content for key, content in saved.members.items() if key != name})
    with pytest.raises(ValueError, match=f"{CORRUPT}.*{name}"):
        DuelingDoubleDQN.load("edited.zip")


def test_duplicate_member_raises(saved):
    write_archive(saved.members)
    with ZipFile("edited.zip", "a") as archive, warnings.catch_warnings(action="ignore"):
        archive.writestr("policy.pth", saved.members["policy.pth"])
    with pytest.raises(ValueError, match=f"{CORRUPT}.*policy.pth"):
        DuelingDoubleDQN.load("edited.zip")


def test_deflated_archive_loads(saved):
    write_archive(saved.members, ZIP_DEFLATED)
    assert th.equal(flatten_weights(DuelingDoubleDQN.load("edited.zip")), flatten_weights(saved.model))


def test_unbounded_compression_method_raises(saved):
    write_archive(saved.members, ZIP_BZIP2)
    with pytest.raises(ValueError, match=f"{CORRUPT}.*compression"):
        DuelingDoubleDQN.load("edited.zip")


@pytest.mark.parametrize("field_offset", [20, 24], ids=["compressed_size", "uncompressed_size"])
def test_oversized_member_raises_before_it_is_read(saved, field_offset):
    content = bytearray(saved.content)
    struct.pack_into("<I", content, saved.directory_offset + field_offset, 2**31)
    Path("edited.zip").write_bytes(content)
    with pytest.raises(ValueError, match=f"{CORRUPT}.*declare"):
        read_saved_attributes("edited.zip")


def test_checksum_of_weights_is_verified(saved):
    content = bytearray(saved.content)
    content[saved.content.index(next(saved.model.q_net.parameters()).detach().numpy().tobytes())] ^= 0x40
    Path("edited.zip").write_bytes(content)
    with pytest.raises(ValueError, match=f"{CORRUPT}.*CRC"):
        verify_checksums("edited.zip")


def test_checksums_of_replay_members_are_left_to_their_reader(saved):
    write_archive(saved.members | {"replay/data": b"transitions"})
    Path("edited.zip").write_bytes(Path("edited.zip").read_bytes().replace(b"transitions", b"Transitions"))
    assert DuelingDoubleDQN.load("edited.zip").num_timesteps == 40


def test_stream_keeps_its_position(saved):
    stream = io.BytesIO(saved.content)
    read_saved_attributes(stream), verify_checksums(stream)
    assert stream.read() == saved.content


def test_newer_format_asks_for_upgrade():
    write_archive({"data": json.dumps({"sb3_dueling_format": FORMAT_VERSION + 1})})
    with pytest.raises(ValueError, match=r"edited\.zip.*upgrade"):
        read_saved_attributes("edited.zip")


@pytest.mark.parametrize(("algorithm", "names_from_dqn"), [(DQN, True), (PPO, False)])
def test_foreign_archive_raises_unless_allowed(algorithm, names_from_dqn):
    algorithm("MlpPolicy", "CartPole-v1", gamma=0.5, device="cpu").save("foreign")
    with pytest.raises(ValueError, match=r"foreign\.zip.*another algorithm") as raised:
        read_saved_attributes("foreign.zip")
    assert ("DuelingDoubleDQN.from_dqn" in str(raised.value)) == names_from_dqn
    assert read_saved_attributes("foreign.zip", allow_foreign=True)["gamma"] == 0.5


def test_missing_file_raises_file_not_found():
    with pytest.raises(FileNotFoundError, match=r"missing\.zip"):
        DuelingDoubleDQN.load("missing")
