import numpy as np
import pytest

from sb3_dueling import make_atari


def play_game(env_id, batched, **wrapper_kwargs):
    """One game of random actions: its rewards and its logged score."""
    env = make_atari(env_id, seed=0, batched=batched, wrapper_kwargs=wrapper_kwargs)
    env.reset()
    rng, rewards, info = np.random.default_rng(0), [], {}
    while "episode" not in info:
        _, (reward,), _, (info,) = env.step(rng.integers(env.action_space.n, size=1))
        rewards.append(reward)
    return np.array(rewards), info["episode"]["r"]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("env_id", "wrapper_kwargs", "life_count"),
    [
        ("ALE/Breakout-v5", {}, 5),
        ("ALE/Asterix-v5", {"terminal_on_life_loss": False, "clip_reward": False}, 3),
        ("ALE/Pong-v5", {}, 0),
    ],
)
def test_each_life_is_penalized_once_and_score_is_unchanged(env_id, wrapper_kwargs, life_count, batched):
    plain_rewards, plain_score = play_game(env_id, batched, **wrapper_kwargs)
    rewards, score = play_game(env_id, batched, **wrapper_kwargs, life_loss_penalty=2.5)
    differences = rewards - plain_rewards
    assert differences[differences != 0].tolist() == [-2.5] * life_count
    assert score == plain_score


@pytest.mark.parametrize("batched", [False, True])
def test_truncation_is_not_penalized(batched):
    options = {"env_kwargs": {"max_episode_steps": 5}, "wrapper_kwargs": {"life_loss_penalty": 1}}
    env = make_atari("ALE/Breakout-v5", seed=0, batched=batched, **options)
    env.reset()
    steps = [env.step(np.array([0])) for _ in range(5)]
    assert [(rewards[0], dones[0]) for _, rewards, dones, _ in steps] == [(0, False)] * 4 + [(0, True)]


@pytest.mark.parametrize("penalty", [-1, np.nan, np.inf, "1"])
def test_invalid_penalty_is_rejected(penalty):
    with pytest.raises(ValueError, match="life_loss_penalty must be a finite number >= 0"):
        make_atari("ALE/Breakout-v5", wrapper_kwargs={"life_loss_penalty": penalty})
