import inspect
import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import OBSERVATION_KINDS, CounterEnv, StepCallback, flatten_weights, make_model
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn import policies as sb3_policies
from torch import nn

from sb3_dueling import DuelingDoubleDQN


def test_learns_cartpole():
    settings = {"learning_rate": 1e-3, "batch_size": 64, "n_steps": 10, "target_update_interval": 500}
    model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", exploration_steps=3000, seed=0, **settings)
    env = make_vec_env("CartPole-v1", 5, seed=1)
    model.learn(40_000, EvalCallback(env, StopTrainingOnRewardThreshold(200), eval_freq=1000))
    # Random play lasts about 22 steps.
    assert evaluate_policy(model, env, 10)[0] > 150


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_prioritized_n_step_training_updates_priorities_and_logs(kind):
    model = make_model(kind, n_envs=2, prioritized_replay=True, n_steps=3).learn(80)
    assert len(np.unique(model.replay_buffer.priorities.errors)) > 10
    for key in ("q_mean", "value_mean", "action_gap", "td_error", "grad_norm", "loss", "n_updates", "learning_rate"):
        assert np.isfinite(dict(model.logger.name_to_value)[f"train/{key}"])


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_seed_determines_weights_with_or_without_evaluation(kind, two_threads):
    def train(seed, evaluates):
        model = make_model(kind, seed=seed, prioritized_replay=True, exploration_final_eps=0.3)
        env = DuelingDoubleDQN._wrap_env(OBSERVATION_KINDS[kind][1]())
        callback = EvalCallback(env, eval_freq=30, n_eval_episodes=1, deterministic=False) if evaluates else None
        return flatten_weights(model.learn(80, callback))

    expected = train(1, False)
    assert th.equal(train(1, True), expected)
    assert not th.equal(train(2, False), expected)


def test_constructor_takes_dqn_arguments_in_order():
    expected = list(inspect.signature(DQN).parameters)
    assert list(inspect.signature(DuelingDoubleDQN).parameters)[: len(expected)] == expected


def test_hindsight_replay_trains_and_resumes():
    model = DuelingDoubleDQN(
        "MultiInputPolicy", BitFlippingEnv(4, max_steps=4), replay_buffer_class=HerReplayBuffer, buffer_size=500
    )
    model.learn(140).save_checkpoint("her")
    loaded = DuelingDoubleDQN.load("her", BitFlippingEnv(4, max_steps=4))
    loaded.load_replay_buffer("her.zip", truncate_last_traj=False)
    assert isinstance(loaded.replay_buffer, HerReplayBuffer)
    assert (loaded.learn(20).replay_buffer.size(), loaded._n_updates) == (160, 15)


class CustomPolicy(sb3_policies.DQNPolicy):
    pass


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        (sb3_policies.MlpPolicy, {"policy_kwargs": {"dueling": True}}),
        (CustomPolicy, {}),
        ("MlpPolicy", {"policy_kwargs": {"optimizer_class": th.optim.RMSprop, "activation_fn": nn.Tanh}}),
        ("MlpPolicy", {"replay_buffer_class": ReplayBuffer}),
        ("MlpPolicy", {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}),
        ("MlpPolicy", {"train_freq": (1, "episode"), "gradient_steps": -1, "tau": 0.1}),
    ],
)
def test_code_written_for_dqn_trains_saves_and_loads(policy, settings):
    model = DuelingDoubleDQN(policy, "CartPole-v1", **settings)
    initial_weights = flatten_weights(model)
    model.learn(150).save("model")
    assert not th.equal(flatten_weights(model), initial_weights)
    assert th.equal(flatten_weights(DuelingDoubleDQN.load("model")), flatten_weights(model))


def test_overridden_predict_selects_training_actions():
    class ConstantDQN(DuelingDoubleDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic)[0] * 0 + 1, state

    assert make_model(algorithm=ConstantDQN, learning_starts=0).learn(40).replay_buffer.actions[:40].all()


def test_attribute_changes_take_effect_in_next_call():
    model, batch_sizes = make_model().learn(60), []
    model.lr_schedule, model.tau, model.batch_size = (lambda _: 0.0), 0.0, 3
    expected = flatten_weights(model)
    model.q_net_target.register_forward_hook(lambda _, args, __: batch_sizes.append(len(args[0])))
    assert th.equal(flatten_weights(model.learn(40)), expected)
    assert batch_sizes == [3] * 10


def test_callback_locals_match_sb3():
    results = {}
    for algorithm in (DQN, DuelingDoubleDQN):
        callback = StepCallback(lambda model: None)
        make_model(algorithm=algorithm).learn(30, callback)
        results[algorithm] = (callback.n_calls, set(callback.locals) - {"__class__", "rollout", "gradient_steps"})
    assert results[DQN] == results[DuelingDoubleDQN]


@pytest.mark.parametrize(
    "copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
@pytest.mark.parametrize("kind", ["vector", "image"])
def test_copy_made_during_learn_trains_independently(kind, copy, two_threads):
    model, copies = (
        make_model(kind, env=VecNormalize(make_vec_env("CartPole-v1")) if kind == "vector" else None, verbose=1),
        [],
    )
    model.learn(60, StepCallback(lambda model: copies.append(copy(model)) if model.num_timesteps == 54 else None))
    expected, (model_copy,) = flatten_weights(model), copies
    copied_weights = flatten_weights(model_copy)
    assert not th.equal(flatten_weights(model_copy.learn(40)), copied_weights)
    assert th.equal(flatten_weights(model), expected)
    assert model_copy.get_vec_normalize_env() is (model_copy.env if kind == "vector" else None)


class PlainNetwork(nn.Linear):
    def set_training_mode(self, mode):
        self.train(mode)

    def _predict(self, observations, deterministic):
        return self(observations).argmax(1)


def test_policy_with_plain_module_trains_in_training_mode():
    modes = []

    class PlainPolicy(sb3_policies.DQNPolicy):
        def make_q_net(self):
            return PlainNetwork(4, 2)

        def set_training_mode(self, mode):
            modes.append(mode)
            super().set_training_mode(mode)

    assert DuelingDoubleDQN(PlainPolicy, "CartPole-v1").learn(120)._n_updates == modes.count(True) == 5


def test_sb3_policy_subclass_respects_action_space_start():
    env = CounterEnv(action_space=spaces.Discrete(3, start=5))
    assert DuelingDoubleDQN(CustomPolicy, env).learn(120).predict(np.ones(2), deterministic=True)[0] in (5, 6, 7)
