"""Builds transitions, buffers and buffer files without a model."""

import io
from zipfile import ZipFile

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dueling.replay import CompactReplayBuffer
from sb3_dueling.replay.buffer import get_chronological_positions
from sb3_dueling.replay.serialization import read_buffer, write_buffer
from sb3_dueling.trees import map_leaves

IMAGE_SPACE = spaces.Box(0, 255, (3, 16, 16), np.uint8)
SPACES = {
    "vector": spaces.Box(0, 1, (4,)),
    "image": IMAGE_SPACE,
    "dict": spaces.Dict(image=IMAGE_SPACE, vector=spaces.Box(0, 1, (2,)), kind=spaces.Discrete(3)),
}
ACTION_SPACE = spaces.Discrete(9, start=-2)


def make_buffer(space=IMAGE_SPACE, size=40, n_envs=2, buffer_class=CompactReplayBuffer, device="cpu", **options):
    if issubclass(buffer_class, CompactReplayBuffer):
        options.setdefault("seed", 0)
    return buffer_class(
        size, SPACES[space] if isinstance(space, str) else space, ACTION_SPACE, device, n_envs, **options
    )


def generate_steps(space, n_envs, step_count, seed=0):
    """Yield the arguments of ``add``. Images are stacks that gain a frame a step; half of the frames are noise."""
    rng = np.random.default_rng(seed)

    def advance(leaf_space, previous=None):
        shape = (n_envs, *leaf_space.shape)
        if len(shape) < 4:
            return (rng.random(shape) * 3).astype(leaf_space.dtype)
        frames = rng.integers(256, size=(n_envs, 1, *shape[2:])).astype(leaf_space.dtype)
        frames[rng.random(n_envs) < 0.5, :, 1:] = 7
        return np.concatenate([(np.zeros(shape, leaf_space.dtype) if previous is None else previous)[:, 1:], frames], 1)

    obs = map_leaves(advance, space)
    for _ in range(step_count):
        next_obs, done = map_leaves(advance, space, obs), rng.random(n_envs) < 0.1
        infos = [{"TimeLimit.truncated": is_timeout} for is_timeout in done & (rng.random(n_envs) < 0.5)]
        yield obs, next_obs, rng.integers(-2, 7, size=n_envs), rng.normal(size=n_envs), done, infos
        obs = map_leaves(np.copy, next_obs)
        map_leaves(
            lambda leaf, first, done=done: np.copyto(leaf.T, first.T, where=done), obs, map_leaves(advance, space)
        )


def fill_buffer(buffer, step_count, with_masks=False, seed=0):
    rng = np.random.default_rng(seed)
    for step in generate_steps(buffer.observation_space, buffer.n_envs, step_count, seed):
        buffer.add(*step)
        if with_masks:
            buffer.add_action_masks(*rng.random((2, buffer.n_envs, 9)) < 0.5)
        if getattr(buffer, "priorities", None):
            buffer.update_priorities(buffer.sample_indices(2), rng.normal(size=2) * 3)
    return buffer


def get_content(buffer):
    """Every transition, oldest first, with its priority and masks."""
    indices = (get_chronological_positions(buffer)[:, None] * buffer.n_envs + np.arange(buffer.n_envs)).ravel()
    content = buffer.transitions(indices)._asdict()
    if len(indices) and buffer.priorities is not None:
        content |= {"errors": buffer.priorities.errors[indices], "largest_error": buffer.priorities.largest_error}
    return content | {"masks": buffer.get_action_masks(indices, indices)}


def assert_same_content(actual, expected):
    th.testing.assert_close(get_content(actual), get_content(expected), rtol=0, atol=0, check_device=False)


def save_buffer(buffer):
    stream = io.BytesIO()
    with ZipFile(stream, "w") as archive:
        write_buffer(archive, buffer, "run:7")
    return stream.getvalue()


def load_buffer(data, empty_buffer):
    return read_buffer(io.BytesIO(data), empty_buffer, "saved.pkl")
