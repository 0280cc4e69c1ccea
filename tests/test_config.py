import pytest
from gymnasium import spaces
from helpers import CounterEnv, make_model
from stable_baselines3.common.buffers import ReplayBuffer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_steps": 0}, "n_steps must be an integer >= 1 and <= 10,000, got 0"),
        ({"n_steps": 10**9}, "n_steps must be"),
        ({"batch_size": 10**9}, "batch_size must be"),
        ({"greedy_fraction": 1.5}, "greedy_fraction must be"),
        ({"exploration_repeat": 10**9}, "exploration_repeat must be"),
        ({"gradient_steps": 10**9}, "gradient_steps must be"),
        ({"batch_size": 2**20, "n_steps": 10_000}, "batch_size=1048576, n_steps=10000.*GB"),
        ({"policy_kwargs": {"net_arch": [10**6, 10**6]}}, "net_arch=.*GB"),
        ({"loss": "hubber"}, "loss must be"),
        ({"precision": "fp16"}, "precision must be"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"learning_rate": "1e-4"}, "learning_rate must be"),
        ({"double_q": "False"}, "double_q must be"),
        ({"train_freq": 0}, "train_freq must be"),
        ({"train_freq": (0.5, "transition")}, "train_freq must be"),
        ({"dubble_q": True}, "dubble_q"),
        ({"policy_kwargs": {"duelling": True}}, "duelling"),
        ({"policy_kwargs": {"dueling": "false"}}, "dueling must be True or False"),
        ({"policy_kwargs": {"aggregation": "avg"}}, "aggregation must be"),
        ({"policy_kwargs": {"blank_rows": 4}}, "blank_rows=4 requires"),
        ({"exploration_fraction": 0.2, "exploration_steps": 5}, "set one to None"),
        ({"final_advantage_penalty": -1}, "final_advantage_penalty must be"),
        ({"prioritized_replay": True, "replay_buffer_class": ReplayBuffer}, "omit replay_buffer_class"),
        ({"buffer_size": 10**12}, "GB.*buffer_size"),
        ({"env": CounterEnv(action_space=spaces.Box(-1, 1))}, "Discrete actions"),
        ({"env": CounterEnv(action_space=spaces.MultiDiscrete([2, 2]))}, "Discrete actions"),
    ],
)
def test_invalid_setting_raises_at_construction(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_model(**settings)
