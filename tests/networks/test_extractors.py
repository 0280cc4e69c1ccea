from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import PONG, BanditEnv, make_model
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dueling import DuelingDoubleDQN

GRIDS = {
    "uint8, channels last": (spaces.Box(0, 255, (7, 7, 3), np.uint8), 0),
    "bool, channels last": (spaces.Box(0, 1, (10, 10, 4), bool), 0),
    "float, channels first": (spaces.Box(0, 1, (2, 6, 8)), 1),
    "two axes": (spaces.Box(0, 1, (6, 7), np.int64), 0),
    "large float": (spaces.Box(0, 1, (1, 40, 40)), 1),
}


def draw_marked_row(space, row_axis, rng):
    """The best action says whether the marked row is in the upper or the lower half."""
    grid, row = np.zeros(space.shape, space.dtype), rng.choice([1, 2, -2, -3])
    np.moveaxis(grid, row_axis, 0)[row] = 1
    return grid, int(row < 0)


def train_and_evaluate(policy, env, timesteps):
    settings = {"learning_rate": 1e-3, "learning_starts": 32, "batch_size": 16, "buffer_size": 1000, "train_freq": 2}
    model = DuelingDoubleDQN(policy, env, exploration_final_eps=0.5, seed=0, device="cpu", **settings).learn(timesteps)
    return model, evaluate_policy(model, model.get_env(), 30)[0]


@pytest.mark.parametrize(("space", "row_axis"), GRIDS.values(), ids=GRIDS)
def test_cnn_policy_learns_grid(space, row_axis):
    model, score = train_and_evaluate("CnnPolicy", BanditEnv(space, 2, partial(draw_marked_row, space, row_axis)), 160)
    assert score == 1
    assert model.q_net.features_extractor.cnn[0].in_channels == (min(space.shape) if len(space.shape) == 3 else 1)


def test_multi_input_policy_learns_grid_beside_vector():
    space, row_axis = GRIDS["bool, channels last"]
    env = gym.wrappers.TransformObservation(
        BanditEnv(space, 2, partial(draw_marked_row, space, row_axis)),
        lambda grid: {"grid": grid, "direction": 1},
        spaces.Dict(grid=space, direction=spaces.Discrete(4)),
    )
    model, score = train_and_evaluate("MultiInputPolicy", env, 200)
    model.save("model")
    assert score == 1
    assert type(DuelingDoubleDQN.load("model").q_net.features_extractor.extractors["grid"]).__name__ == "SmallCNN"


def test_nature_cnn_learns_sprite_position_on_textured_background(two_threads):
    background = np.random.default_rng(0).integers(100, size=(1, 40, 40), dtype=np.uint8)

    def draw_sprite(rng):
        image, lane, row = background.copy(), rng.integers(3), rng.integers(8, 24)
        image[:, row : row + 4, 6 + 10 * lane : 10 + 10 * lane] = 255
        return image, lane

    env = BanditEnv(spaces.Box(0, 255, background.shape, np.uint8), 3, draw_sprite)
    assert train_and_evaluate("CnnPolicy", env, 300)[1] > 0.9


def test_width_scales_nature_cnn_channels_and_is_saved():
    policy_kwargs = {"features_extractor_kwargs": {"width": 0.5, "features_dim": 24}}
    model = make_model("image", env=PONG, learning_starts=100, policy_kwargs=policy_kwargs).learn(108)
    model.save("model")
    loaded = DuelingDoubleDQN.load("model")
    shapes = [tuple(weight.shape) for weight in loaded.q_net.features_extractor.parameters() if weight.ndim > 1]
    assert shapes == [(16, 4, 8, 8), (32, 16, 4, 4), (32, 32, 3, 3), (24, 32 * 7 * 7)]
    # A batch takes the sparse convolutions, and a single image the dense ones.
    observations = model.replay_buffer.sample(4).observations.numpy()
    expected = [model.predict_values(observation).q for observation in observations]
    np.testing.assert_allclose(loaded.predict_values(observations).q, expected, atol=1e-5)


@pytest.mark.parametrize("width", [0, 1000, "half"])
def test_invalid_width_raises(width):
    with pytest.raises(ValueError, match=f"width must be a number > 0 and <= 16, got {width!r}"):
        make_model("image", policy_kwargs={"features_extractor_kwargs": {"width": width}})
