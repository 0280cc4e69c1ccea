import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from replay_helpers import IMAGE_SPACE, SPACES, assert_same_content, fill_buffer, generate_steps, make_buffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.replay.adapters import adapt_buffer

GAMMA = 0.9
ATARI_SPACE = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def compute_reference_window(history, start, env_index, n_steps):
    total = 0.0
    for length, step in enumerate(history[start : start + n_steps], 1):
        total += GAMMA ** (length - 1) * step["reward"][env_index]
        if step["done"][env_index] or step["interrupted"]:
            break
    terminated = step["done"][env_index] and not step["truncated"][env_index]
    return history[start]["obs"][env_index], step["next_obs"][env_index], total, GAMMA**length, terminated


@given(
    capacity=st.integers(1, 12),
    n_envs=st.integers(1, 3),
    n_steps=st.integers(1, 5),
    step_count=st.integers(1, 40),
    padding=st.sampled_from(["zeros", "repeat", "not a stack"]),
    seed=st.integers(0, 1000),
)
def test_transitions_match_reference(capacity, n_envs, n_steps, step_count, padding, seed):
    rng = np.random.default_rng(seed)

    def make_frames(count):
        # Few distinct frames, which differ only in the last byte, so that they often repeat.
        planes = np.zeros((n_envs, count, 16, 16), np.uint8)
        planes[:, :, -1, -1] = rng.integers(4, size=(n_envs, count))
        return planes

    def make_first_stack():
        return make_frames(1).repeat(3, axis=1) * np.uint8([padding != "zeros"] * 2 + [1])[:, None, None]

    buffer = make_buffer("image", capacity * n_envs, n_envs, n_steps=n_steps, gamma=GAMMA)
    history, obs = [], make_first_stack()
    for _ in range(step_count):
        next_obs = make_frames(3) if padding == "not a stack" else np.concatenate([obs[:, 1:], make_frames(1)], axis=1)
        done, action = rng.random(n_envs) < 0.2, rng.integers(7, size=n_envs)
        step = {"obs": obs, "next_obs": next_obs, "reward": rng.normal(size=n_envs), "done": done, "action": action}
        history.append(step | {"truncated": done & (rng.random(n_envs) < 0.5), "interrupted": rng.random() < 0.1})
        infos = [{"TimeLimit.truncated": flag} for flag in history[-1]["truncated"]]
        buffer.add(obs, next_obs, action, step["reward"], done, infos)
        obs = np.where((done | history[-1]["interrupted"])[:, None, None, None], make_first_stack(), next_obs)
        if history[-1]["interrupted"]:
            buffer.end_episodes()

    for start in range(max(step_count - capacity, 0), step_count):
        for env_index in range(n_envs):
            actual = buffer.transitions(np.array([start % capacity * n_envs + env_index]))
            obs, next_obs, total, discount, terminated = compute_reference_window(history, start, env_index, n_steps)
            assert np.array_equal(actual.observations[0], obs)
            assert np.array_equal(actual.next_observations[0], next_obs)
            assert actual.rewards.item() == pytest.approx(total, abs=1e-5)
            assert (GAMMA if n_steps == 1 else actual.discounts.item()) == pytest.approx(discount)
            assert (actual.dones.item(), actual.actions.item()) == (terminated, history[start]["action"][env_index])


@pytest.mark.parametrize(
    "space",
    [*SPACES, spaces.Box(0, 255, (2, 16, 16), np.float32), spaces.Box(0, 1, (2, 16, 16, 3), bool), spaces.Discrete(3)],
    ids=str,
)
def test_samples_match_sb3_buffer(space):
    sb3_class = DictReplayBuffer if space == "dict" else ReplayBuffer
    expected = fill_buffer(make_buffer(space, 150, 1, sb3_class), 200)._get_samples(np.arange(150))
    actual = fill_buffer(make_buffer(space, 150, 1), 200)._get_samples(np.arange(150))
    assert type(actual) is type(expected)
    th.testing.assert_close(actual._asdict(), expected._asdict(), rtol=0, atol=0)


@pytest.mark.parametrize("norm_obs", [False, True])
def test_normalized_samples_match_sb3_buffer(norm_obs):
    normalizer = VecNormalize(make_vec_env("CartPole-v1"), norm_obs=norm_obs)
    normalizer.ret_rms.var = 4.0
    if norm_obs:
        normalizer.obs_rms.mean += 1
    expected = fill_buffer(make_buffer("vector", 9, 1, ReplayBuffer), 9)._get_samples(np.arange(9), normalizer)
    actual = fill_buffer(make_buffer("vector", 9, 1), 9).transitions(np.arange(9), normalizer)
    th.testing.assert_close(actual._asdict(), expected._asdict(), rtol=0, atol=0)


def test_add_accepts_lists_and_scalars():
    buffer = make_buffer("vector", n_envs=1)
    buffer.add([1, 2, 3, 4], [[5, 6, 7, 8]], 1, 0.5, True, [{}])
    samples = buffer.sample(1)
    assert [field.tolist() for field in samples[:5]] == [[[1, 2, 3, 4]], [[1]], [[5, 6, 7, 8]], [[1]], [[0.5]]]


@pytest.mark.parametrize(("n_envs", "shape"), [(1, (16, 16, 3)), (1, (1, 16, 16, 3)), (2, (2, 16, 16, 3))])
def test_add_transposes_channels_last_images(n_envs, shape):
    buffer, images = make_buffer(n_envs=n_envs), np.random.default_rng(0).integers(256, size=shape)
    buffer.add(images, images, np.zeros(n_envs), 0, False, [{}] * n_envs)
    np.testing.assert_array_equal(buffer.observations[0], images.reshape(-1, 16, 16, 3).transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("position", "value"),
    [
        (0, {"image": np.zeros((2, 16, 3, 16)), "vector": np.zeros((2, 2)), "kind": [0, 0]}),
        (1, {"image": np.zeros((2, 3, 16, 16)), "vector": np.zeros(4), "kind": [0, 0]}),
        (2, [0, 0, 0]),
        (3, ["a", "b"]),
        (4, np.zeros((2, 2))),
        (5, [{}] * 3),
    ],
    ids=["obs", "next_obs", "action", "reward", "done", "infos"],
)
def test_invalid_add_leaves_full_buffer_unchanged(position, value):
    buffer, expected = (fill_buffer(make_buffer("dict", 8, n_steps=2), 9) for _ in range(2))
    arguments = list(next(generate_steps(SPACES["dict"], 2, 1, seed=1)))
    arguments[position] = value
    with pytest.raises(ValueError):
        buffer.add(*arguments)
    assert_same_content(buffer, expected)


def test_reset_removes_transitions_priorities_and_masks():
    buffer = fill_buffer(make_buffer(priority_exponent=0.5), 30, with_masks=True)
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.rng = np.random.default_rng(0)
    assert_same_content(fill_buffer(buffer, 3), fill_buffer(make_buffer(priority_exponent=0.5), 3))


@pytest.mark.parametrize("copy_buffer", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_copy_is_independent_and_continues_like_original(copy_buffer):
    original = fill_buffer(make_buffer("dict", 2000, priority_exponent=0.5, n_steps=2), 30, with_masks=True)
    duplicate = fill_buffer(copy_buffer(original), 30, seed=1)
    assert original.size() == 30
    assert_same_content(duplicate, fill_buffer(original, 30, seed=1))
    assert duplicate.sample_indices(64).tolist() == original.sample_indices(64).tolist()


def test_buffer_pickled_by_first_release_continues():
    """``model.save(include=["replay_buffer"])`` pickles the buffer. Never save this fixture again."""
    buffer = pickle.loads(Path(__file__).with_name("format1_pickled_buffer.pkl").read_bytes())
    expected = make_buffer(size=8, priority_exponent=0.5, n_steps=2)
    for step in generate_steps(IMAGE_SPACE, 2, 3):
        expected.add(*step)
    assert_same_content(fill_buffer(buffer, 3), fill_buffer(expected, 3))


def test_memory_check_accepts_default_atari_buffer_and_allocates_nothing(monkeypatch):
    monkeypatch.setattr("sb3_dueling.replay.buffer.get_memory_limit", lambda: 2 * 10**9)
    tracemalloc.start()
    adapt_buffer(make_buffer(ATARI_SPACE, 10**6, priority_exponent=0.5)).check_memory(4)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**5


def test_memory_check_rejects_oversized_vector_buffer(monkeypatch):
    monkeypatch.setattr("sb3_dueling.replay.buffer.get_memory_limit", lambda: 2 * 10**9)
    with pytest.raises(ValueError, match=r"needs 5\.3 GB.*limited to 2\.0 GB.*Lower buffer_size"):
        adapt_buffer(make_buffer("vector", 10**8)).check_memory(1)


def test_add_raises_early_if_measured_size_predicts_overflow(monkeypatch):
    # Half of the frames are noise, so a million transitions need about 4 GB.
    monkeypatch.setattr("sb3_dueling.replay.buffer.get_memory_limit", lambda: 2 * 10**9)
    buffer = make_buffer(ATARI_SPACE, 10**6, n_envs=8)
    with pytest.raises(ValueError, match=r"needs 4\.\d GB.*Lower buffer_size"):
        fill_buffer(buffer, 200)
    assert buffer.size() == 128


def test_size_estimate_matches_allocated_memory():
    steps = list(generate_steps(spaces.Box(0, 255, (4, 32, 32), np.uint8), 16, 300))
    tracemalloc.start()
    buffer = make_buffer(spaces.Box(0, 255, (4, 32, 32), np.uint8), 3200, 16)
    for step in steps:
        buffer.add(*step)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert buffer.estimate_full_bytes() == pytest.approx(allocated_bytes, rel=0.1)
