from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import CounterEnv, StepCallback, make_model
from stable_baselines3 import DQN
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.networks.normalizers import Standardizer

# Large enough that learning is on, and too small to change a weight
NEGLIGIBLE_LEARNING_RATE = 1e-30


def get_input_normalizer(network):
    return network.features_extractor.input_normalizers[0]


@pytest.mark.parametrize("shape", [(2, 3), (1, 3)], ids=["per feature", "per channel"])
def test_statistics_match_sb3_running_statistics(shape):
    rng, standardizer, reference = np.random.default_rng(0), Standardizer(shape), RunningMeanStd(0, shape)
    for size, mean in [(2, 0), (7, 1000), (64, 990), (3, -5)]:
        batch = rng.normal(mean, 2, (size, 2, 3))
        standardizer.update(th.tensor(batch).float())
        reference.update(batch.reshape(-1, *shape))
        np.testing.assert_allclose(
            [standardizer.mean, standardizer.variance], [reference.mean, reference.var], rtol=1e-4
        )


def test_constant_feature_is_clipped():
    standardizer = Standardizer((2,))
    standardizer.update(th.tensor([[1.0, 5], [5, 5]]))
    assert standardizer(th.tensor([[7.0, 5], [3, 6]])).tolist() == [[2, 0], [0, 10]]


def test_observation_units_do_not_change_q_values():
    def compute_q_values(scale, shift):
        space = spaces.Box(-np.inf, np.inf, (4,))
        env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs * scale + shift, space)
        model = make_model(env=env, learning_rate=1e-2, exploration_final_eps=1).learn(200)
        return model.predict_values(np.full(4, 0.03) * scale + shift).q

    expected = compute_q_values(1, 0)
    np.testing.assert_allclose(compute_q_values(np.float32([1000, 1, 30, 2]), np.float32(5)), expected, rtol=1e-2)


@pytest.mark.parametrize("factor", [1024, 1 / 1024])
@pytest.mark.parametrize("first_rewarded_step", [1, 70], ids=["dense", "sparse"])
def test_reward_units_scale_q_values_and_logs_exactly(first_rewarded_step, factor):
    def train(factor):
        env = gym.wrappers.TransformReward(
            CounterEnv(100), lambda reward: factor * reward * (reward >= first_rewarded_step)
        )
        model = make_model(env=env, learning_rate=1e-2, prioritized_replay=True, advantage_penalty=0.1).learn(200)
        logs = [model.logger.name_to_value[f"train/{key}"] for key in ("q_mean", "td_error", "action_gap")]
        return np.array([*model.predict_values(np.float32([1, 50])).q, *logs])

    np.testing.assert_allclose(train(factor), factor * train(1), rtol=1e-6)


def test_changing_value_scale_preserves_q_values():
    settings = {"learning_rate": NEGLIGIBLE_LEARNING_RATE, "policy_kwargs": {"standardise": False}}
    model, observation = make_model(env=CounterEnv(400), **settings).learn(24), th.tensor([[1.0, 2.0]])
    expected = model.q_net(observation)
    model.learn(300, reset_num_timesteps=False)
    assert model.q_net.value_scaler.scale > 100
    th.testing.assert_close([model.q_net(observation), model.q_net_target(observation)], [expected] * 2)


def test_background_is_fitted_then_frozen_and_copied_with_weights():
    model = make_model("image", learning_starts=0).learn(160)
    background = th.as_tensor(model.env.envs[0].unwrapped.background[:, :, 0]).expand(4, -1, -1)
    assert th.equal(get_input_normalizer(model.q_net_target).background, background)
    other_model = make_model("image")
    other_model.env.envs[0].unwrapped.background[:] = 7
    other_model.set_parameters(model.get_parameters())
    assert th.equal(get_input_normalizer(other_model.learn(40).q_net).background, background)


def test_inputs_are_fitted_when_train_is_overridden():
    class CustomDQN(DuelingDoubleDQN):
        def train(self, gradient_steps, batch_size):
            pass

    assert get_input_normalizer(make_model("image", algorithm=CustomDQN).learn(40).q_net).background.any()


def test_prediction_does_not_change_statistics_and_resuming_does():
    model, observations = make_model().learn(100), np.full((3, 4), 0.1)
    model.save("model")
    loaded = DuelingDoubleDQN.load("model", model.env, learning_rate=NEGLIGIBLE_LEARNING_RATE)
    loaded.predict(observations * 50)
    assert np.array_equal(loaded.predict_values(observations).q, model.predict_values(observations).q)
    assert get_input_normalizer(loaded.learn(200).q_net).count > get_input_normalizer(model.q_net).count


def pretrain(model, kind):
    optimizer = th.optim.SGD(model.q_net.parameters(), 0.01)
    model.q_net(model.policy.obs_to_tensor(model.observation_space.sample())[0])[0, 0].backward()
    optimizer.step()
    return model


def pretrain_and_reload(model, kind):
    pretrain(model, kind).save("model")
    return DuelingDoubleDQN.load("model", model.env, device="cpu")


def load_sb3_weights(model, kind):
    model.learn(40).policy.load_state_dict(make_model(kind, algorithm=DQN).policy.state_dict())
    return model


def freeze_first_layer(model, kind):
    next(model.q_net.parameters()).requires_grad_(False)
    return model


@pytest.mark.parametrize("prepare", [pretrain, pretrain_and_reload, load_sb3_weights, freeze_first_layer])
@pytest.mark.parametrize("kind", ["vector", "image"])
def test_learn_preserves_function_of_user_weights(kind, prepare):
    env = CounterEnv() if kind == "vector" and prepare is not load_sb3_weights else None
    model = prepare(make_model(kind, env=env, learning_rate=NEGLIGIBLE_LEARNING_RATE), kind)
    observations = model.env.reset().copy()
    expected = model.predict_values(observations).q
    assert model.learn(40)._n_updates > 0
    np.testing.assert_allclose(model.predict_values(observations).q, expected, atol=1e-6)


def test_zero_learning_rate_leaves_fitted_statistics_unchanged():
    model, observation = make_model(env=CounterEnv(400)).learn(40), np.float32([1, 2])
    model.lr_schedule, expected = lambda _: 0.0, model.predict_values(observation).q
    assert np.array_equal(model.learn(200).predict_values(observation).q, expected)


def make_late_reward_env():
    return gym.wrappers.TransformReward(CounterEnv(400), lambda step: 100.0 * (step > 60))


def test_value_scale_counts_loaded_demonstrations():
    make_model(env=make_late_reward_env(), gradient_steps=0).learn(100).save_replay_buffer("buffer")
    model = make_model(env=make_late_reward_env())
    model.load_replay_buffer("buffer")
    assert model.learn(24).q_net.value_scaler.scale == 100


@pytest.mark.parametrize(("is_edited", "expected"), [(False, 100), (True, 1)])
def test_first_reward_sets_scale_only_for_unedited_weights(is_edited, expected):
    model = make_model(env=make_late_reward_env()).learn(40)
    assert (pretrain(model, "vector") if is_edited else model).learn(80).q_net.value_scaler.scale == expected


def test_weights_loaded_during_learn_keep_their_function():
    dqn, observation = make_model(algorithm=DQN, env=CounterEnv(400)), th.tensor([[1.0, 2.0]])
    callback = StepCallback(
        lambda model: model.num_timesteps != 30 or model.policy.load_state_dict(dqn.policy.state_dict())
    )
    model = make_model(env=CounterEnv(400), learning_rate=NEGLIGIBLE_LEARNING_RATE).learn(200, callback)
    th.testing.assert_close(model.q_net(observation), dqn.q_net(observation))


def test_loading_target_network_leaves_online_network_unchanged():
    model, observation = make_model(), th.ones(1, 4)
    initial_state = deepcopy(model.q_net.state_dict())
    expected = model.learn(40).q_net(observation)
    model.q_net_target.load_state_dict(initial_state)
    assert th.equal(model.q_net(observation), expected)


def test_pretrained_sb3_extractor_loads_and_keeps_its_function():
    model = make_model("image", learning_rate=NEGLIGIBLE_LEARNING_RATE)
    extractor, images = NatureCNN(model.observation_space), th.rand(2, 4, 36, 36)
    model.q_net.features_extractor.load_state_dict(extractor.state_dict())
    th.testing.assert_close(model.learn(40).q_net.features_extractor(images), extractor(images))


def test_compiled_network_is_calibrated_with_its_target():
    model = make_model(env=CounterEnv())
    model.q_net = th.compile(model.q_net, backend="eager")
    with th.compiler.set_stance("force_eager"):
        assert model.learn(24).q_net.value_scaler.scale == model.q_net_target.value_scaler.scale > 1
