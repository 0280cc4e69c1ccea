"""The fixtures were saved by the first release. Never save them again: add new ones for a new format."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import OBSERVATION_KINDS, BanditEnv, flatten_parameters, make_model
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_dueling import DuelingDoubleDQN, MlpPolicy, MultiInputPolicy
from sb3_dueling.trees import map_leaves

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINTS = sorted(path.stem.removeprefix("format1_checkpoint_") for path in FIXTURES.glob("format1_checkpoint_*"))


def read_expected(name, field):
    with np.load(FIXTURES / "format1_checkpoints_expected.npz") as arrays:
        prefix = f"{name}/{field}"
        leaves = {
            key[len(prefix) + 1 :]: arrays[key] for key in arrays if key == prefix or key.startswith(prefix + "/")
        }
    return leaves.get("", leaves)


def get_checkpoint_path(name):
    return FIXTURES / f"format1_checkpoint_{name}.zip"


def make_sampling_env(space, action_count):
    return BanditEnv(space, action_count, lambda _: (space.sample(), 0))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_format1_checkpoint_has_same_q_values(name):
    model = DuelingDoubleDQN.load(get_checkpoint_path(name), device="cpu")
    model.save("format2")
    observations = read_expected(name, "observations")
    for loaded in (model, DuelingDoubleDQN.load("format2", device="cpu")):
        np.testing.assert_allclose(loaded.predict_values(observations).q, read_expected(name, "q"), atol=1e-5)
        target_q_values = loaded.q_net_target(map_leaves(th.from_numpy, observations)).detach()
        np.testing.assert_allclose(target_q_values, read_expected(name, "target_q"), atol=1e-5)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_format1_checkpoint_has_same_optimizer_state(name):
    model = DuelingDoubleDQN.load(get_checkpoint_path(name), device="cpu")
    saved = load_from_zip_file(get_checkpoint_path(name), load_data=False, device="cpu")[1]["policy.optimizer"]["state"]
    states = [dict(model.policy.optimizer.state.get(parameter, {})) for parameter in model.q_net.parameters()]
    if model.q_net.options.dueling and not model.q_net.options.separate_streams:
        # V was row 0 of the last layer.
        for advantage_state, value_state in zip(states[-4:-2], states[-2:], strict=True):
            assert value_state.get("step") == advantage_state.get("step")
            for key in advantage_state.keys() - {"step"}:
                advantage_state[key] = th.cat([value_state[key], advantage_state[key]])
        del states[-2:]
    th.testing.assert_close({index: state for index, state in enumerate(states) if state}, saved, atol=0, rtol=0)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_format1_checkpoint_has_same_buffer(name):
    model = DuelingDoubleDQN.load(get_checkpoint_path(name), device="cpu")
    model.load_replay_buffer(get_checkpoint_path(name))
    transitions = model.replay_buffer.transitions(np.arange(model.num_timesteps))
    for field in ("observations", "next_observations", "actions", "rewards", "dones"):
        map_leaves(np.testing.assert_allclose, read_expected(name, field), getattr(transitions, field))
    if model.prioritized_replay:
        np.testing.assert_array_equal(model.replay_buffer.priorities.errors[:120], read_expected(name, "errors")[:120])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_format1_checkpoint_resumes_with_same_normalizers(name):
    saved = DuelingDoubleDQN.load(get_checkpoint_path(name), device="cpu")
    env = make_vec_env(lambda: make_sampling_env(saved.observation_space, saved.action_space.n), saved.n_envs)
    model = DuelingDoubleDQN.load(get_checkpoint_path(name), env, device="cpu").learn(40)
    assert model.replay_buffer.size() * model.n_envs == saved.num_timesteps + 40
    assert int(next(reversed(model.policy.optimizer.state.values()))["step"]) == model._n_updates > saved._n_updates
    states = [loaded.q_net.state_dict() for loaded in (saved, model)]
    changed_names = {key.rsplit(".")[-1] for key in states[0] if not th.equal(states[0][key], states[1][key])}
    expected_changes = {
        "standardise": {"mean", "variance", "count"},
        "dict": {"mean", "variance", "count"},
        "unfitted_background": {"background"},
    }
    assert changed_names == {"weight", "bias"} | expected_changes.get(name, set())


def test_format1_checkpoint_has_same_vec_normalize_statistics():
    model = DuelingDoubleDQN.load(get_checkpoint_path("vec_normalize"), make_vec_env("CartPole-v1", 2))
    np.testing.assert_array_equal(model.env.obs_rms.mean, read_expected("vec_normalize", "observation_mean"))


def test_format1_policy_file_has_same_q_values():
    policy = MlpPolicy.load(FIXTURES / "format1_policy.pth", "cpu")
    q_values = policy.q_net(th.from_numpy(read_expected("standardise", "observations"))).detach()
    np.testing.assert_allclose(q_values, read_expected("standardise", "q"), atol=1e-5)


def test_format1_policy_file_keeps_flattening_grid():
    policy = MultiInputPolicy.load(FIXTURES / "format1_policy_grid.pth", "cpu")
    q_values = policy.q_net({"grid": th.linspace(0, 1, 18).view(1, 2, 3, 3)}).detach()
    np.testing.assert_allclose(q_values, [[-0.2735744, -0.6632189]], atol=1e-6)


def test_format1_model_and_separate_buffer_open_intact():
    expected = np.load(FIXTURES / "format1_expected.npz")
    model = DuelingDoubleDQN.load(FIXTURES / "format1_model.zip", OBSERVATION_KINDS["dict"][1](2), device="cpu")
    model.load_replay_buffer(FIXTURES / "format1_buffer.pkl")
    windows = model.replay_buffer.transitions(np.arange(48))
    observations = map_leaves(th.Tensor.numpy, windows.next_observations)
    np.testing.assert_array_equal(observations["image"], expected["images"])
    np.testing.assert_allclose(windows.rewards, expected["returns"], rtol=1e-6)
    np.testing.assert_array_equal(model.replay_buffer.priorities.errors[:48], expected["errors"])
    np.testing.assert_allclose(model.predict_values(observations).q, expected["q"], atol=1e-5)
    assert model.learn(8).num_timesteps == 56


def test_lambda_saved_by_other_python_must_be_passed_again():
    file = FIXTURES / "format1_python311_lambda.zip"
    with pytest.raises(ValueError, match=r"only Python 3\.11 .*custom_objects=dict\(learning_rate=\.\.\.\)"):
        DuelingDoubleDQN.load(file)
    DuelingDoubleDQN.load(file, custom_objects={"learning_rate": lambda remaining: 0.5 * remaining}).save("model")
    model = DuelingDoubleDQN.load("model", "CartPole-v1")
    np.testing.assert_allclose(model.predict_values(np.ones(4, np.float32)).q, [-0.35009, -0.219249], atol=1e-5)
    assert (model.lr_schedule(0.5), model.learn(8).num_timesteps) == (0.25, 208)


def make_dqn(kind):
    if kind == "grid":
        env = make_sampling_env(spaces.Dict(grid=spaces.Box(0, 1, (5, 5, 2))), 3)
        return make_model("dict", algorithm=DQN, env=env)
    if kind == "dict":
        return make_model("dict", algorithm=DQN, env=make_sampling_env(spaces.Dict(kind=spaces.Discrete(3)), 3))
    env = (
        gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 50 * reward) if kind == "vector" else None
    )
    return make_model(kind, algorithm=DQN, env=env, n_steps=2)


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("kind", ["vector", "image", "dict", "grid"])
def test_from_dqn_preserves_q_values_and_trains(kind, is_saved):
    dqn = make_dqn(kind).learn(60)
    dqn.save("dqn")
    dqn_parameters, observations = flatten_parameters(dqn), dqn._last_obs
    expected = dqn.q_net(dqn.policy.obs_to_tensor(observations)[0]).detach()
    model = DuelingDoubleDQN.from_dqn("dqn", dqn.env) if is_saved else DuelingDoubleDQN.from_dqn(dqn)
    np.testing.assert_allclose(model.predict_values(observations).q, expected, atol=1e-5)

    initial_value_weight = model.q_net.value_net[0].weight.clone()
    model.learn(16).save("model")
    assert not th.equal(model.q_net.value_net[0].weight, initial_value_weight)
    assert th.equal(flatten_parameters(dqn), dqn_parameters)
    loaded = DuelingDoubleDQN.load("model")
    assert (loaded.num_timesteps, loaded.n_steps) == (76, dqn.n_steps)
    np.testing.assert_allclose(loaded.predict_values(observations).q, expected, atol=0.1)
