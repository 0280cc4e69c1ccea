"""The class paths that buffers pickled by version 0.1 refer to, as in ``save(include=["replay_buffer"])``."""

from sb3_dueling.replay.samplers import Priorities, SumTree

__all__ = ["Priorities", "SumTree"]
