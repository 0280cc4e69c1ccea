import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import OBSERVATION_KINDS, BanditEnv, CounterEnv, make_model
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.networks.preprocessing import LeafEncoder
from sb3_dueling.trees import map_leaves

HEADS = [{}, {"aggregation": "max", "layer_norm": True}, {"separate_streams": True}, {"dueling": False}]
HEADS += [head | {"histogram_bins": 5} for head in HEADS if "layer_norm" not in head]


@pytest.mark.parametrize(("aggregation", "expected"), [("mean", [9.0, 11.0]), ("max", [8.0, 10.0])])
def test_aggregation_matches_worked_numbers(aggregation, expected):
    model = make_model(policy_kwargs={"net_arch": [], "aggregation": aggregation})
    for layer, bias in ((model.q_net.value_net[0], [10.0]), (model.q_net.q_net[0], [1.0, 3.0])):
        layer.weight.data.zero_()
        layer.bias.data = th.tensor(bias)
    q, value, advantage = model.predict_values(np.zeros(4, np.float32))
    assert (q.tolist(), value, (advantage + 10).tolist()) == (expected, 10, expected)


def test_histogram_head_matches_worked_numbers():
    model = make_model(policy_kwargs={"net_arch": [], "histogram_bins": 2, "histogram_limit": 4})
    for layer, odds in ((model.q_net.value_net[0], [1.0, 3.0]), (model.q_net.q_net[0], [1.0, 1.0, 1.0, 9.0])):
        layer.weight.data.zero_()
        layer.bias.data = th.tensor(odds).log()
    # The bins' centers are -2 and 2, and the two actions have odds of 1 and 9 for the upper one.
    q, value, advantage = model.predict_values(np.zeros(4, np.float32))
    np.testing.assert_allclose([*q, value, *advantage], [0, 1.6, 0.8, -0.8, 0.8], atol=1e-6)


def test_histogram_head_learns_values_in_env_units():
    env = TransformReward(BanditEnv(spaces.Discrete(2), 2, lambda rng: (rng.integers(2),) * 2), lambda r: 500 * r)
    settings = {"learning_rate": 1e-2, "exploration_final_eps": 1, "train_freq": 1}
    model = make_model(env=env, policy_kwargs={"histogram_bins": 21, "histogram_limit": 2}, **settings).learn(200)
    model.save("model")
    q_values = DuelingDoubleDQN.load("model").predict_values(np.arange(2)).q
    np.testing.assert_allclose(q_values, [[500, 0], [0, 500]], atol=10)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"histogram_bins": 1}, {}, "histogram_bins must be 0, or an integer from 2 to 1,000, got 1"),
        ({"histogram_bins": 10**9}, {}, "histogram_bins must be"),
        ({"histogram_limit": math.nan}, {}, "histogram_limit must be a finite number > 0, got nan"),
        ({"histogram_bins": 5}, {"loss": "mse"}, "loss='mse' would have no effect"),
    ],
)
def test_invalid_histogram_raises(options, settings, message):
    with pytest.raises(ValueError, match=message):
        make_model(policy_kwargs=options, **settings)


@pytest.mark.parametrize("head", HEADS, ids=str)
@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_every_parameter_trains_and_rows_are_independent(kind, head):
    model = make_model(kind, n_envs=3, policy_kwargs=head).learn(60)
    assert all(parameter.grad.any() for parameter in model.q_net.parameters())
    q_values, actions = model.predict_values(model._last_obs).q, model.predict(model._last_obs, deterministic=True)[0]
    assert actions.tolist() == q_values.argmax(1).tolist()
    for row in range(3):
        observation = map_leaves(lambda leaf, row=row: leaf[row], model._last_obs)
        np.testing.assert_allclose(model.predict_values(observation).q, q_values[row], atol=1e-5)
        assert model.predict(observation, deterministic=True)[0].tolist() == actions[row]


@pytest.mark.parametrize("kind", ["vector", "image"])
def test_sb3_attribute_chain_gives_one_advantage_per_action(kind):
    model = make_model(kind, n_envs=3).learn(120)
    inputs = preprocess_obs(th.as_tensor(model._last_obs), model.observation_space)
    outputs = model.q_net.q_net(model.q_net.features_extractor(inputs)).detach()
    expected = model.predict_values(model._last_obs).advantage
    np.testing.assert_allclose(outputs - outputs.mean(1, keepdim=True), expected, atol=1e-5)


def test_separate_streams_match_paper():
    model = make_model("image", policy_kwargs={"separate_streams": True, "centre_images": False})
    network, images = model.q_net, th.randint(255, (2, 4, 36, 36), dtype=th.uint8)
    trunk, dense = th.nn.Sequential(*network.features_extractor.cnn), network.features_extractor.linear[0]
    hidden = dense(trunk(images / 255)).relu()
    value, advantage = network.value_net(hidden[:, :512]), network.q_net(hidden[:, 512:])
    outputs = value + advantage - advantage.mean(1, keepdim=True), network(images)
    expected, gradients = (th.autograd.grad(q[:, 0].sum(), [trunk[0].weight, dense.weight]) for q in outputs)
    th.testing.assert_close(gradients, (expected[0] / math.sqrt(2), expected[1]))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_blank_rows_are_invisible(dtype):
    model = make_model("image", policy_kwargs={"blank_rows": 6}).learn(40)
    images = model._last_obs.repeat(3, axis=0).astype(dtype)
    images[1, :, :6] = images[2, :, 6] = 255
    original, changed_above, changed_below = model.predict_values(images).q
    np.testing.assert_allclose(changed_above, original, atol=1e-6)
    assert np.abs(changed_below - original).max() > 1e-3


class CustomCnn(NatureCNN):
    pass


@pytest.mark.parametrize("centre_images", [None, True])
def test_custom_extractor_gets_sb3_input_by_default(centre_images):
    options = {"features_extractor_class": CustomCnn, "centre_images": centre_images}
    model, inputs = make_model("image", policy_kwargs=options).learn(40), []
    model.q_net.features_extractor.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    model.predict(model._last_obs, deterministic=True)
    assert th.equal(inputs[0], th.tensor(model._last_obs) / 255) == (centre_images is None)


@pytest.mark.parametrize("name", ["features_extractor.cnn.0", "features_extractor.cnn", "features_extractor", "q_net"])
def test_hook_sees_tensors_and_leaves_values_unchanged(name):
    model, inputs = make_model("image").learn(40), []
    expected = model.predict_values(model._last_obs).q
    model.q_net.get_submodule(name).register_forward_hook(lambda _, args, __: inputs.extend(args))
    np.testing.assert_allclose(model.predict_values(model._last_obs).q, expected, atol=1e-5)
    assert [type(tensor) for tensor in inputs] == [th.Tensor]


@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3), start=st.integers(-3, 3))
def test_one_hot_encoding_matches_sb3(sizes, start):
    space = spaces.MultiDiscrete(sizes, start=[start] * len(sizes), seed=0)
    observations = th.tensor(np.stack([space.sample() for _ in range(4)]))
    assert th.equal(LeafEncoder(space, True)(observations), preprocess_obs(observations - start, space))


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_averaging_state_dicts_preserves_q_values(kind):
    model = make_model(kind).learn(40)
    expected, state = model.predict_values(model._last_obs).q, model.policy.state_dict()
    assert all(tensor.is_floating_point() for tensor in state.values())
    model.policy.load_state_dict({name: th.stack([tensor] * 3).mean(0) for name, tensor in state.items()})
    np.testing.assert_allclose(model.predict_values(model._last_obs).q, expected, atol=1e-4)


def test_target_update_copies_value_scale():
    trained, observations = make_model(env=CounterEnv(100)).learn(60), th.ones(1, 2)
    model = make_model(env=CounterEnv(100), learning_starts=100)
    model.q_net.load_state_dict(trained.q_net.state_dict())
    assert th.equal(model.learn(16).q_net_target(observations), trained.q_net(observations))
