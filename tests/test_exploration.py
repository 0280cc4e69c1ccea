from itertools import groupby

import numpy as np
import pytest
from gymnasium import spaces
from helpers import CounterEnv, StepCallback, make_model, prefer_action

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.exploration import EpsilonGreedy

GREEDY = -1


def select_action_sequences(epsilon, max_repeat_count):
    # So many actions that two consecutive repeats hardly ever share one.
    explorer = EpsilonGreedy(spaces.Discrete(10**9), np.random.default_rng(0))
    steps = [
        explorer.select_actions(lambda: np.full(2, GREEDY), 2, epsilon, None, max_repeat_count) for _ in range(20_000)
    ]
    return np.transpose(steps).tolist()


def get_repeat_counts(actions):
    return [len(list(group)) for action, group in groupby(actions) if action != GREEDY]


def record_epsilons(model, *args, **kwargs):
    epsilons = []
    model.learn(*args, StepCallback(lambda model: epsilons.append(model.exploration_rate)), **kwargs)
    return epsilons


@pytest.mark.parametrize("max_repeat_count", [1, 20])
@pytest.mark.parametrize("epsilon", [0, 0.1, 0.7, 1])
def test_epsilon_is_fraction_of_random_steps(epsilon, max_repeat_count):
    for actions in select_action_sequences(epsilon, max_repeat_count):
        assert 1 - actions.count(GREEDY) / len(actions) == pytest.approx(epsilon, rel=0.1)


def test_repeat_counts_follow_inverse_square_law():
    counts = get_repeat_counts(select_action_sequences(0.5, 3)[0])
    np.testing.assert_allclose(np.bincount(counts) / len(counts), np.array([0, 36, 9, 4]) / 49, atol=0.01)


@pytest.mark.parametrize("learning_starts", [0, 600])
def test_actions_repeat_in_training_but_not_in_predict(learning_starts):
    env = CounterEnv(action_space=spaces.Discrete(1000, start=5))
    settings = {"exploration_repeat": 50, "exploration_final_eps": 1, "learning_starts": learning_starts}
    model = make_model(env=env, **settings).learn(600)
    assert 10 < max(get_repeat_counts(env.actions)) <= 50
    assert max(get_repeat_counts(int(model.predict(np.ones(2))[0]) for _ in range(200))) <= 2


def test_each_env_explores_independently():
    model = make_model(n_envs=8, learning_starts=0, gradient_steps=0, buffer_size=4000, exploration_final_eps=0.5)
    prefer_action(model, 0)
    model.exploration_schedule = lambda _: 0.5
    deviation_counts = model.learn(4000).replay_buffer.actions.sum(axis=(1, 2))
    # Binomial(8, 1/4). One draw for all envs would give a variance of 5.
    assert (deviation_counts.mean(), deviation_counts.var()) == pytest.approx((2, 1.5), rel=0.15)


@pytest.mark.parametrize("reset_num_timesteps", [True, False])
def test_short_calls_explore_like_one_long_call(reset_num_timesteps):
    def train(call_count):
        model = make_model(exploration_steps=150, learning_starts=50)
        calls = [
            record_epsilons(model, 200 // call_count, reset_num_timesteps=reset_num_timesteps)
            for _ in range(call_count)
        ]
        return np.concatenate(calls).tolist(), model._n_updates

    assert train(10) == train(1)
    assert train(1)[0][75] == pytest.approx(0.505)


def make_constant_epsilon_model(**settings):
    return make_model(exploration_initial_eps=1, exploration_final_eps=1, learning_starts=0, **settings)


def test_greedy_fraction_ends_run_without_random_actions():
    env = CounterEnv(action_space=spaces.Discrete(1000))
    model = make_constant_epsilon_model(env=env, greedy_fraction=0.25, learning_rate=0)
    prefer_action(model, 8)
    model.learn(40)
    # After step 31, 9 of the 40 steps remain.
    assert [action == 8 for action in env.actions] == [False] * 31 + [True] * 9


def test_extended_run_explores_until_its_own_greedy_fraction():
    make_constant_epsilon_model(greedy_fraction=0.25).learn(40).save("model")
    model = DuelingDoubleDQN.load("model", make_model().get_env())
    assert record_epsilons(model, 40) == [1] * 21 + [0] * 19


def test_predict_uses_evaluation_epsilon():
    model = make_model(evaluation_eps=0.2)
    prefer_action(model, 0)
    model.exploration_rate = 1.0
    assert model.predict(np.zeros((5000, 4), np.float32))[0].mean() == pytest.approx(0.1, abs=0.02)


def test_random_actions_come_from_overridden_sample():
    class EvenDiscrete(spaces.Discrete):
        def sample(self):
            return super().sample() // 2 * 2

    env = CounterEnv(action_space=EvenDiscrete(6))
    make_model(env=env, exploration_final_eps=1).learn(100)
    assert set(env.actions) == {0, 2, 4}


def test_extending_finished_run_does_not_raise_epsilon():
    make_model(exploration_fraction=0.5).learn(40).save_checkpoint("run")
    model = DuelingDoubleDQN.load("run", "CartPole-v1", exploration_fraction=0.5)
    assert (set(record_epsilons(model, 400)), model.num_timesteps) == ({0.01}, 440)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exploration_initial_eps": 0.6, "exploration_final_eps": 0.1, "exploration_fraction": 0.5}, [0.6, 0.35, 0.1]),
        ({"custom_objects": {"exploration_steps": 40, "exploration_final_eps": 0}}, [1, 0.5, 0]),
        ({"exploration_final_eps": 0.3}, [0.3, 0.3, 0.3]),
        ({"custom_objects": {"exploration_schedule": lambda _: 0.7}}, [0.7, 0.7, 0.7]),
    ],
)
def test_schedule_passed_to_load_takes_effect(options, expected):
    make_model(exploration_steps=10).learn(40).save("model")
    epsilons = record_epsilons(DuelingDoubleDQN.load("model", "CartPole-v1", **options), 80)
    assert epsilons[:41:20] == pytest.approx(expected)
