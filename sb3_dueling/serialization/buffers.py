"""Finds and reads the replay buffer that belongs to a saved model."""

from pathlib import Path
from typing import IO, cast

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling.files import File, open_for_reading, resolve_load_path
from sb3_dueling.replay.serialization import read_buffer, read_checkpoint_id
from sb3_dueling.serialization.archive import CHECKPOINT_NAME

# The second is the zoo's name.
_BUFFER_NAMES = (CHECKPOINT_NAME, "replay_buffer.pkl")


def find_buffer_file(model_path: Path, checkpoint_id: str) -> Path | None:
    """The model's own file, or one beside it, if it holds the buffer that was saved at the same moment."""
    paths = [model_path, *map(model_path.with_name, _BUFFER_NAMES)]
    return next((path for path in paths if read_checkpoint_id(path) == checkpoint_id), None)


def load_buffer(path: File, empty_buffer: ReplayBuffer, env: VecEnv | None, truncate_last_traj: bool) -> ReplayBuffer:
    file = resolve_load_path(path, ".pkl")
    with open_for_reading(file) as stream:
        buffer = read_buffer(cast(IO[bytes], stream), empty_buffer, file)
    if isinstance(buffer, HerReplayBuffer):
        assert env is not None, "HerReplayBuffer requires an environment: pass env= to load()."
        buffer.set_env(env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    buffer.device = empty_buffer.device
    return buffer
