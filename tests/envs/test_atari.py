import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dueling import make_atari
from sb3_dueling.envs.emulator import find_active_wrappers


def test_make_atari_matches_sb3_frame_stack():
    env_id = "BreakoutNoFrameskip-v4"
    env, reference = make_atari(env_id, seed=1), VecFrameStack(make_atari_env(env_id, seed=1), 4)
    assert env.observation_space == reference.observation_space
    np.testing.assert_array_equal(env.reset(), reference.reset())
    steps, expected = ([each.step([1]) for _ in range(60)] for each in (env, reference))
    np.testing.assert_equal(steps, expected)
    assert any(dones[0] for _, _, dones, _ in steps)


def test_make_atari_keeps_sticky_actions_of_id():
    assert make_atari("ALE/Pong-v5").get_attr("ale")[0].getFloat("repeat_action_probability") == 0.25


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("env_id", "step_limit"), [(PONG, 3), ("ALE/Breakout-v5", 70)])
def test_max_episode_steps_counts_agent_steps(env_id, step_limit, batched):
    env = make_atari(env_id, seed=0, batched=batched, env_kwargs={"max_episode_steps": step_limit})
    env.reset()
    infos = [env.step([1])[3][0] for _ in range(2 * step_limit)]
    assert [step for step, info in enumerate(infos, 1) if "episode" in info] == [step_limit, 2 * step_limit]
    assert infos[-1]["TimeLimit.truncated"]
    assert env.get_attr("episode_steps") == [[step_limit, step_limit]]


def test_time_limit_patched_by_zoo_counts_as_passive(monkeypatch):
    class PatchedTimeLimit(gym.wrappers.TimeLimit):
        def step(self, action):
            return super().step(action)

    game = gym.make("ALE/Pong-v5", max_episode_steps=9)
    monkeypatch.setattr(gym.wrappers, "TimeLimit", PatchedTimeLimit)
    assert find_active_wrappers(PatchedTimeLimit(game, 5)) == []
