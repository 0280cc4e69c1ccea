from functools import partialmethod

import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecFrameStack

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.envs import inspection

# The tests that fork do nothing in the child but step CartPole.
pytestmark = pytest.mark.filterwarnings("ignore:The `render_mode` attribute", "ignore:.*use of fork")


class StepOnlyVectorEnv:
    """A third-party vector env, like SuperSuit's: it is no ``VecEnv``, and has no method for inspection."""

    def __init__(self, env):
        for name in ("num_envs", "observation_space", "action_space", "seed", "reset", "step_async", "step_wait"):
            setattr(self, name, getattr(env, name))


class Adapter(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


class UnimplementedVecEnv(DummyVecEnv):
    def get_attr(self, attr_name, indices=None):
        if attr_name == "render_mode":
            return [None] * self.num_envs
        raise NotImplementedError

    env_method = env_is_wrapped = partialmethod(get_attr)


class StubVecEnv(DummyVecEnv):
    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs


class SubprocVecEnvWithoutHasAttr(SubprocVecEnv):
    has_attr = VecEnv.has_attr


@pytest.fixture(params=["adapter", UnimplementedVecEnv, StubVecEnv])
def opaque_env(request):
    if request.param == "adapter":
        return Adapter(StepOnlyVectorEnv(make_vec_env("CartPole-v1", 2)))
    return make_vec_env("CartPole-v1", 2, vec_env_cls=request.param)


def test_opaque_vec_env_reports_defaults(opaque_env):
    assert not inspection.has_attribute(opaque_env, "total_steps")
    assert not inspection.has_wrapper(opaque_env, gym.wrappers.ClipReward)
    assert not inspection.is_atari(opaque_env)
    assert (inspection.get_stack_size(opaque_env), inspection.get_step_counts(opaque_env)) == (1, None)


def test_model_trains_on_opaque_vec_env(opaque_env):
    model = DuelingDoubleDQN("MlpPolicy", opaque_env, buffer_size=100, learning_starts=8, batch_size=4)
    assert model.learn(32).learn(32, reset_num_timesteps=False)._n_updates > 0


@pytest.mark.parametrize(("vec_env_class", "expected"), [(SubprocVecEnv, [1]), (SubprocVecEnvWithoutHasAttr, None)])
def test_missing_attribute_does_not_end_subprocess(vec_env_class, expected):
    env = make_vec_env("CartPole-v1", vec_env_cls=vec_env_class, vec_env_kwargs={"start_method": "fork"})
    assert not inspection.has_attribute(env, "missing")
    env.reset(), env.step(np.array([0]))
    assert inspection.get_step_counts(env) == expected
    env.close()


def test_stack_size_is_read_from_either_stacking_wrapper():
    kwargs = {"wrapper_class": gym.wrappers.FrameStackObservation, "wrapper_kwargs": {"stack_size": 3}}
    assert inspection.get_stack_size(make_vec_env("CartPole-v1", **kwargs)) == 3
    assert inspection.get_stack_size(VecFrameStack(make_vec_env("CartPole-v1"), 2)) == 2


@pytest.mark.parametrize(("env_id", "expected"), [(PONG, True), ("ale_py:ALE/Pong-v5", True), ("CartPole-v1", False)])
def test_atari_is_detected_from_id_env_and_vec_env(env_id, expected):
    env = make_vec_env(env_id)
    assert inspection.is_atari_id(env_id) == inspection.is_atari(env) == inspection.is_atari(env.envs[0]) == expected


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((210, 160, 3), True), ((250, 160), True), ((4, 210, 160, 1), True), ((84, 84, 4), False), ((3,), False)],
)
def test_raw_screen_is_detected_from_shape(shape, expected):
    assert inspection.is_raw_screen(shape) == expected
