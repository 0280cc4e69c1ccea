from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import MaskedEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dueling.envs.fast_dummy_vec_env import get_fast_view


class ReusedInfoEnv(gym.Wrapper):
    """Returns one info dict, whose array it modifies in place."""

    def __init__(self, source):
        super().__init__(MaskedEnv(source))
        self.info = {"step_count": np.zeros(1)}

    def step(self, action):
        self.info["step_count"] += 1
        self.info.pop("terminal_observation", None)
        return *self.env.step(action)[:4], self.info


@pytest.mark.parametrize("source", ["info", "observation"])
def test_view_returns_same_independent_results_as_dummy_vec_env(source):
    env, reference = (DummyVecEnv([partial(ReusedInfoEnv, source)] * 2) for _ in range(2))
    view, results = get_fast_view(env), []
    for stepped_envs in ([view, env, view] * 4, [reference] * 12):
        stepped_envs[0].seed(0)
        stepped_envs[0].reset()
        results.append([each.step(np.array([2, 3])) for each in stepped_envs])
    assert type(view) is not type(env) is DummyVecEnv
    np.testing.assert_equal(*results)
