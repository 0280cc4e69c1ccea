import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import CounterEnv, StepCallback, flatten_weights, make_model, make_stacked_sprite_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda model: model.learn(4),
        lambda model: model.set_env(CounterEnv()),
        lambda model: evaluate_policy(model, model.get_env(), 1),
        lambda model: model.learn(50, StepCallback(lambda _: False), reset_num_timesteps=False),
    ],
    ids=["learn", "set_env", "evaluation in the training env", "callback"],
)
@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_every_stored_window_occurred(interrupt, optimize_memory_usage):
    model = make_model(env=CounterEnv(), n_steps=3, gamma=1.0, optimize_memory_usage=optimize_memory_usage).learn(12)
    interrupt(model)
    buffer = model.learn(12, reset_num_timesteps=False).replay_buffer
    windows = buffer.transitions(np.arange(buffer.size()))
    for (episode, start), (next_episode, end), window_return in zip(
        windows.observations, windows.next_observations, windows.rewards, strict=True
    ):
        assert episode == next_episode
        assert 1 <= end - start <= 3
        assert window_return == sum(range(int(start) + 1, int(end) + 1))
    assert not windows.dones.any()


def test_step_at_which_callback_stops_is_stored():
    model = make_model(env=CounterEnv(100)).learn(50, StepCallback(lambda model: model.num_timesteps < 5))
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.rewards[:10, 0].tolist() == [*range(1, 10), 0]


def test_normalized_observations_under_frame_stack_raise():
    with pytest.raises(ValueError, match="Apply VecNormalize last"):
        make_model(env=VecFrameStack(VecNormalize(make_vec_env(CounterEnv)), 2))


def test_normalized_rewards_under_image_wrappers_are_stored_raw():
    model = make_model("image", env=VecNormalize(make_stacked_sprite_env(), norm_obs=False)).learn(40)
    assert (set(model.replay_buffer.rewards.ravel()), model._n_updates) == ({0, 1}, 5)


def test_replay_holds_raw_observations_under_vec_normalize():
    model = make_model(env=VecNormalize(make_vec_env(CounterEnv))).learn(28)
    np.testing.assert_allclose(model.replay_buffer.next_observations[:28, 0, 1], [*range(1, 8)] * 4, atol=1e-4)
    assert model.replay_buffer.sample(64, model.get_vec_normalize_env()).observations.min() < 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("name", "step"), [("reward", 33), ("observation", 33), ("observation", 35)])
def test_non_finite_value_raises_before_it_is_stored(name, step, value):
    class FaultyEnv(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            factor = value if len(self.env.actions) == step else 1
            return (observation, reward * factor, *rest) if name == "reward" else (observation * factor, reward, *rest)

    model = make_model(env=FaultyEnv(CounterEnv()))
    with pytest.raises(ValueError, match=f"NaN or infinite {name} at timestep {step}"):
        model.learn(100)
    assert th.isfinite(flatten_weights(model)).all()
    assert model.replay_buffer.size() == step - 1


def test_reward_ends_return_but_not_episode():
    env = gym.wrappers.TransformReward(CounterEnv(length=9), lambda step: {3: 1, 5: -1}.get(step, 0))
    model = make_model(env=env, terminal_on_reward=True, n_steps=3, gamma=0.5).learn(8)
    samples = model.replay_buffer.transitions(np.arange(6))
    assert samples.observations.tolist() == [[1, step] for step in range(6)]
    assert samples.rewards.ravel().tolist() == [0.25, 0.5, 1, -0.5, -1, 0]
    assert samples.dones.ravel().tolist() == [1, 1, 1, 1, 1, 0]
