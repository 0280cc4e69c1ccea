import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from replay_helpers import fill_buffer, make_buffer
from stable_baselines3.common.buffers import ReplayBuffer

SHAPE = (4, 2, 3, 16, 16)
INDEX_ENTRIES = st.one_of(
    st.integers(-3, 4),
    st.slices(4),
    st.sampled_from([..., None, True, False, np.int64(1), np.array(1), [], 1.5]),
    st.lists(st.integers(-2, 1), min_size=1, max_size=2),
    st.sampled_from([np.array([[0], [1]]), np.arange(4) % 2 == 0, np.eye(4, 2, dtype=bool), np.eye(16, dtype=bool)]),
    st.just(np.arange(np.prod(SHAPE)).reshape(SHAPE) % 7 == 0),
)
INDICES = st.one_of(
    basic_indices(SHAPE, allow_newaxis=True), INDEX_ENTRIES, st.lists(INDEX_ENTRIES, max_size=6).map(tuple)
)


def make_buffers():
    return fill_buffer(make_buffer(size=8), 6), fill_buffer(make_buffer(size=8, buffer_class=ReplayBuffer), 6)


@settings(max_examples=300)
@given(INDICES)
def test_any_index_reads_and_writes_as_numpy(index):
    buffer, sb3_buffer = make_buffers()
    try:
        expected = sb3_buffer.observations[index]
    except IndexError:
        with pytest.raises(IndexError):
            buffer.observations[index]
        with pytest.raises(IndexError):
            buffer.observations[index] = 0
    else:
        actual = buffer.observations[index]
        np.testing.assert_array_equal(actual, expected, strict=True)
        if np.shares_memory(expected, sb3_buffer.observations):
            assert not actual.flags.writeable
        buffer.observations[index] = sb3_buffer.observations[index] = ~expected
    np.testing.assert_array_equal(np.asarray(buffer.observations), sb3_buffer.observations, strict=True)
    np.testing.assert_array_equal(np.asarray(buffer.next_observations), sb3_buffer.next_observations, strict=True)


def test_write_broadcasts_as_numpy():
    buffer, sb3_buffer = make_buffers()
    for index, value in [(1, 9), (np.s_[2:], np.arange(16)), (np.s_[:, 1, :, 3], 5), (0, np.ones((3, 16, 16)))]:
        buffer.observations[index] = sb3_buffer.observations[index] = value
    np.testing.assert_array_equal(buffer.observations, sb3_buffer.observations)


def test_operators_give_numpy_result():
    buffer, sb3_buffer = make_buffers()
    np.testing.assert_array_equal(buffer.observations == 7, sb3_buffer.observations == 7)
    assert np.mean(buffer.observations / 255) == np.mean(sb3_buffer.observations / 255)


def test_writes_that_cannot_reach_buffer_raise():
    buffer, _ = make_buffers()
    with pytest.raises(ValueError, match="read-only"):
        buffer.observations[0][1] = 0
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(buffer.observations)[0] = 0
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(buffer.observations, copy=False)
    with pytest.raises(TypeError):
        buffer.observations //= 2


@pytest.mark.parametrize("index", [np.s_[:], np.s_[..., ::2]])
def test_selection_larger_than_memory_raises(index, monkeypatch):
    monkeypatch.setattr("sb3_dueling.replay.frames.get_memory_limit", lambda: 10**9)
    with pytest.raises(MemoryError, match="Select fewer steps"):
        make_buffer(spaces.Box(0, 255, (4, 84, 84), np.uint8), 10**5).observations[index]


def test_column_replaced_by_array_is_used():
    buffer, sb3_buffer = make_buffers()
    buffer.observations = sb3_buffer.observations = sb3_buffer.observations // 2
    samples = fill_buffer(buffer, 1, seed=1).transitions(np.arange(8))
    fill_buffer(sb3_buffer, 1, seed=1)
    np.testing.assert_array_equal(samples.observations, sb3_buffer.observations.reshape(8, 3, 16, 16))
    np.testing.assert_array_equal(samples.next_observations, sb3_buffer.next_observations.reshape(8, 3, 16, 16))
