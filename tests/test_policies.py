from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import OBSERVATION_KINDS, CounterEnv, make_model, prefer_action
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dueling import DuelingDoubleDQN, MlpPolicy
from sb3_dueling.trees import map_leaves


@pytest.mark.parametrize("kind", ["image", "dict"])
@pytest.mark.parametrize("rows", [0, slice(None)], ids=["single", "batch"])
def test_channels_last_images_are_read_as_by_sb3(kind, rows, monkeypatch):
    model = make_model(kind, n_envs=3).learn(60)
    observations = map_leaves(
        lambda leaf: (leaf.transpose(0, 2, 3, 1) if leaf.ndim == 4 else leaf)[rows, ...], model._last_obs
    )
    with th.no_grad():
        expected = model.q_net(BaseModel.obs_to_tensor(model.policy, observations)[0]).numpy()[rows]
    monkeypatch.delattr(BaseModel, "obs_to_tensor")
    np.testing.assert_allclose(model.predict_values(observations).q, expected, atol=1e-5)
    assert model.predict(observations, deterministic=True)[0].tolist() == expected.argmax(-1).tolist()


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_policy_and_network_save_and_load_separately(kind):
    model = make_model(kind, policy_kwargs={"aggregation": "max", "separate_streams": True}).learn(40)
    observations = model.policy.obs_to_tensor(model._last_obs)[0]
    model.policy.save("policy")
    model.q_net.save("network")
    for network in (type(model.policy).load("policy", "cpu").q_net, type(model.q_net).load("network", "cpu")):
        assert th.equal(network(observations), model.q_net(observations))


def replace_bias(model):
    model.q_net.q_net[-1].bias = th.nn.Parameter(th.tensor([0.0, 1000.0]))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: (prefer_action(model, 1), prefer_action(model, 1)),
        replace_bias,
        lambda model: setattr(model.q_net.q_net[-1].bias, "data", th.tensor([0.0, 1000.0])),
        lambda model: model.q_net.register_forward_hook(lambda _, __, q_values: -q_values),
        lambda model: setattr(model.q_net, "forward", lambda _: th.tensor([[0.0, 1.0]])),
        lambda model: setattr(model.policy, "_predict", lambda *_, **__: th.tensor([1])),
        lambda model: setattr(model.q_net.value_scaler, "scale", th.tensor(-1.0)),
    ],
    ids=["in place", "parameter", "data", "hook", "forward", "_predict", "buffer"],
)
def test_predict_follows_edit_after_capture(edit):
    model, observation = make_model(), np.zeros(4, np.float32)
    prefer_action(model, 0)
    assert [model.predict(observation, deterministic=True)[0] for _ in range(8)] == [0] * 8
    edit(model)
    assert model.predict(observation, deterministic=True)[0] == 1


def test_concurrent_predictions_match_sequential_ones():
    model = make_model().learn(40)
    batches = np.random.default_rng(0).normal(size=(300, 20, 4)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda batch: model.predict(batch, deterministic=True)[0], batches))
    np.testing.assert_array_equal(np.ravel(actions), model.predict_values(batches.reshape(-1, 4)).q.argmax(1))


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("observation", [np.zeros(2), [0, 0]], ids=["array", "list"])
def test_actions_have_dtype_and_start_of_space(observation, deterministic):
    env = CounterEnv(action_space=spaces.Discrete(4, start=1, dtype=np.int8))
    model = make_model(env=env).learn(100)
    action = model.predict(observation, deterministic=deterministic)[0]
    assert (set(env.actions), action.dtype) == ({1, 2, 3, 4}, np.int8)
    assert not deterministic or action == 1 + model.predict_values(observation).q.argmax()


def test_predictions_under_autocast_do_not_affect_later_ones():
    model, observation = make_model(), np.zeros(4, np.float32)
    prefer_action(model, 0)
    with th.autocast("cpu"):
        assert [model.predict(observation, deterministic=True)[0] for _ in range(8)] == [0] * 8
    model.q_net.q_net[-1].bias.data[1] = 1000
    assert model.predict(observation, deterministic=True)[0] == 1


def test_overridden_build_shares_input_statistics_with_target():
    class CustomPolicy(MlpPolicy):
        def _build(self, lr_schedule):
            DQNPolicy._build(self, lr_schedule)

    model = DuelingDoubleDQN(CustomPolicy, CounterEnv(), target_update_interval=1, learning_rate=1e-30).learn(120)
    th.testing.assert_close(model.q_net_target(th.ones(1, 2)), model.q_net(th.ones(1, 2)))


def test_value_stream_follows_replaced_advantage_stream():
    model = make_model()
    for network in (model.q_net, model.q_net_target):
        network.q_net = th.nn.Sequential(th.nn.Linear(4, 64), th.nn.ReLU(), th.nn.Linear(64, 2), th.nn.Tanh())
    expected = model.q_net.value_net(model.q_net.q_net[:2](th.ones(4))).item()
    assert model.predict_values(np.ones(4, np.float32)).value == pytest.approx(expected, abs=1e-6)
