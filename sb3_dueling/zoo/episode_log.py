"""
A run's learning curve, against the model's own timesteps.

Monitor files cannot give these: beneath an Atari wrapper, ``Monitor`` counts frames, including those of resets.
"""

import io
import time
from pathlib import Path

import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback

EPISODE_LOG_NAME = "episodes.csv"
EPISODE_COLUMNS = ["steps", "seconds", "score"]


def read_episode_log(path: Path) -> pd.DataFrame:
    # A killed run can leave an incomplete last line.
    complete_lines, _, _ = path.read_text().rpartition("\n")
    return pd.read_csv(io.StringIO(complete_lines), names=EPISODE_COLUMNS, skiprows=1, dtype=float)


def get_duration(episodes: pd.DataFrame) -> float:
    """Seconds of training up to the end of the last episode."""
    return float(episodes["seconds"].to_numpy().max(initial=0))


class TimedCallback(BaseCallback):
    """
    Measures training time.

    :param earlier_seconds: The training time of the run that this one resumes
    """

    def __init__(self, earlier_seconds: float = 0.0) -> None:
        super().__init__()
        self._offset_seconds = earlier_seconds

    def _on_training_start(self) -> None:
        self._start_time = time.monotonic()

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time + self._offset_seconds

    def exclude_seconds(self, seconds: float) -> None:
        self._offset_seconds -= seconds


class EpisodeLogger(TimedCallback):
    """
    Appends a row to ``directory/episodes.csv`` at the end of each training episode.

    :param directory: The run directory
    :param earlier_episodes: The episodes of the run that this one resumes. They are copied, so that each directory
        holds its whole curve.
    """

    def __init__(self, directory: Path, earlier_episodes: pd.DataFrame | None = None) -> None:
        super().__init__(0.0 if earlier_episodes is None else get_duration(earlier_episodes))
        self.path = directory / EPISODE_LOG_NAME
        self.earlier_episodes = earlier_episodes

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if self.earlier_episodes is not None:
            self._append_rows(self.earlier_episodes.to_numpy().tolist())

    def _on_step(self) -> bool:
        # sb3-contrib's ARS passes no infos. It gets no log, and its curve is read from the monitor files.
        for info in self.locals.get("infos", ()):
            if "episode" in info:
                self._append_rows([[self.num_timesteps, self.get_elapsed_seconds(), info["episode"]["r"]]])
        return True

    def _append_rows(self, rows: list[list[float]]) -> None:
        with self.path.open("a") as stream:
            if stream.tell() == 0:
                print(*EPISODE_COLUMNS, sep=",", file=stream)
            stream.writelines(f"{steps:.0f},{seconds:.3f},{float(score)}\n" for steps, seconds, score in rows)
