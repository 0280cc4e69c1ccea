"""Runs the episodes of one evaluation side by side, so that the network is called once for all of them."""

from typing import Any, SupportsFloat

import gymnasium as gym

_MAX_ENV_COUNT = 20


def choose_env_count(episode_count: int) -> int:
    """A divisor of ``episode_count``, so that every env plays the same number of episodes."""
    return max(count for count in range(1, _MAX_ENV_COUNT + 1) if episode_count % count == 0)


class EpisodeQuota(gym.Wrapper):
    """
    Stops stepping a monitored env after ``episode_count`` episodes, until it is reset explicitly.

    ``evaluate_policy`` steps all envs until the last one has finished. Without this wrapper, that wastes emulator time,
    and leaves Atari envs in mid-episode, where ``reset`` does not restart them: the next evaluation's scores would
    include points won by this evaluation's model.
    """

    def __init__(self, env: gym.Env, episode_count: int) -> None:
        super().__init__(env)
        self.episode_count = self._remaining_count = episode_count
        self._expects_automatic_reset = False

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if not self._expects_automatic_reset:
            self._remaining_count = self.episode_count
        self._expects_automatic_reset = False
        self._reset_result = self.env.reset(**kwargs)
        return self._reset_result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._remaining_count == 0:
            observation, info = self._reset_result
            return observation, 0.0, False, False, dict(info)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            self._expects_automatic_reset = True
            # A lost life ends no monitored episode.
            self._remaining_count -= "episode" in info
        return observation, reward, terminated, truncated, info
