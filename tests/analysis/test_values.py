import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import MaskedEnv, flatten_weights, make_model, prefer_action
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import make_atari
from sb3_dueling.analysis import OverestimationCallback, explain, measure_values


class ChainEnv(gym.Env):
    """Three states that each pay 1. The last ends the episode, or leads back to the first."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, loops):
        self.loops = loops

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = (self.state + 1) % 3
        return self.state, 1.0, self.state == 0 and not self.loops, False, {}


@pytest.mark.parametrize("offset", [0.0, 2.0, -1.0])
@pytest.mark.parametrize(
    ("loops", "time_limit", "max_steps", "true_values"),
    [(False, 99, 99, [2.71, 1.9, 1]), (False, 2, 99, [2.71, 1.9, 1]), (True, 5, 99, [10] * 3), (True, 99, 4, [10] * 3)],
    ids=["terminates", "truncated before terminal", "always truncated", "reaches max_steps"],
)
def test_known_offset_from_true_values_is_recovered(loops, time_limit, max_steps, true_values, offset):
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(ChainEnv(loops), time_limit), 2)
    model = make_model(env=env, gamma=0.9, policy_kwargs={"net_arch": [], "dueling": False})
    model.q_net.q_net[0].weight.data = th.tensor([true_values, [-9.0] * 3])
    model.q_net.q_net[0].bias.data.fill_(offset)
    report = measure_values(model, env, 3, max_steps)
    assert report.overestimation == pytest.approx(offset, abs=1e-4)
    assert report.obtained[:2] == pytest.approx(true_values[:2], abs=1e-4)


def test_obtained_return_ends_at_reward_if_training_return_does():
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(ChainEnv(loops=True), 5))
    report = measure_values(make_model(env=env, terminal_on_reward=True), env, 1)
    assert (report.obtained.tolist(), report.scores.tolist()) == ([1] * 5, [5])


def test_obtained_return_has_annealed_discount():
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(ChainEnv(loops=False), 5))
    annealed, constant = (make_model(env=env, **gammas) for gammas in ({"initial_gamma": 0.5}, {"gamma": 0.5}))
    reports = [measure_values(model, env, 1) for model in (annealed, constant)]
    assert reports[0].obtained.tolist() == reports[1].obtained.tolist()
    assert len(set(reports[0].obtained)) > 1


@pytest.mark.parametrize("use_action_masks", [True, False])
@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_actions_are_legal_unless_masks_are_disabled(source, use_action_masks):
    env = make_vec_env(lambda: MaskedEnv(source), 2, seed=0)
    model = make_model("dict" if source == "observation" else "vector", env=env, use_action_masks=use_action_masks)
    prefer_action(model, 1)
    measure_values(model, env, 10)
    assert (sum(env.get_attr("illegal_action_count")) == 0) == use_action_masks


def test_truncated_episode_bootstraps_from_legal_action():
    env = make_vec_env(lambda: MaskedEnv("info"), seed=0)
    model = make_model(env=env, gamma=0.5)
    # The best legal action always earns 1, and so has the value 2. The illegal one's value is far too high.
    model.q_net.forward = lambda states: 900 * states + 2 * states.roll(1, 1)
    assert measure_values(model, env, 2).obtained == pytest.approx(2)


def test_explain_applies_masks(monkeypatch):
    monkeypatch.setitem(gym.registry, "Masked-v0", gym.envs.registration.EnvSpec("Masked-v0", MaskedEnv))
    model = make_model(env=MaskedEnv())
    model.q_net.forward = lambda states: 900 * states + 2 * states.roll(1, 1)
    assert explain(model, "out", "Masked-v0", n_episodes=2, progress=False).scores.tolist() == [5, 5]


class MaximizationBiasEnv(gym.Env):
    """Twenty noisy actions, each with a true value of 0."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.normal(), self.np_random.random() < 0.1, False, {}


def test_double_target_reduces_overestimation():
    def measure_overestimation(double_q, seed):
        settings = {"learning_rate": 0.1, "gamma": 0.9, "exploration_final_eps": 1.0, "target_update_interval": 200}
        tabular_policy = {"net_arch": [], "dueling": False}
        model = make_model(
            env=MaximizationBiasEnv(),
            seed=seed,
            double_q=double_q,
            buffer_size=5000,
            policy_kwargs=tabular_policy,
            **settings,
        )
        return measure_values(model.learn(4000), make_vec_env(MaximizationBiasEnv, 20, seed), 400).overestimation

    plain, double = (
        np.mean([measure_overestimation(double_q, seed) for seed in range(3)]) for double_q in (False, True)
    )
    assert plain > 1
    assert double < 0.7 * plain


def test_atari_returns_are_clipped_per_life_and_scores_are_not():
    model = make_model("image", env="SpaceInvadersNoFrameskip-v4", gamma=1.0, evaluation_eps=1.0)
    report = measure_values(model, make_atari("SpaceInvadersNoFrameskip-v4", seed=0), 1)
    rewards = report.obtained[:-1] - report.obtained[1:]
    assert rewards.max() == 1
    assert (rewards < 0).any()
    assert report.scores.item() >= 5 * (rewards == 1).sum()


def test_callback_logs_to_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    make_model(tensorboard_log="board").learn(100, OverestimationCallback(make_vec_env("CartPole-v1"), 50, 1))
    events = EventAccumulator(str(next(tmp_path.glob("board/*")))).Reload()
    predicted, obtained, overestimation = (
        events.Scalars(f"value/{key}") for key in ("predicted", "obtained", "overestimation")
    )
    assert [event.step for event in overestimation] == [50, 100]
    assert overestimation[0].value == pytest.approx(predicted[0].value - obtained[0].value)


def test_callback_does_not_change_training():
    model = make_model().learn(100, OverestimationCallback(make_vec_env("CartPole-v1"), 50, 1))
    assert th.equal(flatten_weights(model), flatten_weights(make_model().learn(100)))
