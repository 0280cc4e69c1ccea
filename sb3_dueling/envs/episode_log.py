"""What ``Monitor`` records and writes, for an emulator that has no ``gym.Env`` to wrap."""

import time
from pathlib import Path

from stable_baselines3.common.monitor import Monitor, ResultsWriter


class EpisodeLog:
    """
    The finished episodes of one emulator, under ``Monitor``'s attribute names.

    :param env_id: The id in the header of the monitor file
    :param path: The monitor file without its suffix, or None to write no file
    """

    def __init__(self, env_id: str, path: Path | None) -> None:
        self.t_start = time.time()
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self.episode_times: list[float] = []
        self.episode_steps: list[int] = []
        header: dict[str, float | str] = {"t_start": self.t_start, "env_id": env_id}
        self._writer = None if path is None else ResultsWriter(f"{path}.{Monitor.EXT}", header)

    def record_episode(self, score: float, frame_count: int, step_count: int) -> dict[str, float]:
        """Record an episode, and return its ``info["episode"]``."""
        elapsed_seconds = time.time() - self.t_start
        self.episode_returns.append(score)
        self.episode_lengths.append(frame_count)
        self.episode_times.append(elapsed_seconds)
        self.episode_steps.append(step_count)
        episode = {"r": score, "l": frame_count, "t": round(elapsed_seconds, 6)}
        if self._writer is not None:
            self._writer.write_row(episode)
        return episode

    def get_episode_rewards(self) -> list[float]:
        return self.episode_returns

    def get_episode_lengths(self) -> list[int]:
        return self.episode_lengths

    def get_episode_times(self) -> list[float]:
        return self.episode_times

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
