"""One replay buffer, composed of frame stores, n-step windows and a sampling distribution."""

from sb3_dueling.replay.batch import Batch
from sb3_dueling.replay.buffer import CompactReplayBuffer

__all__ = ["Batch", "CompactReplayBuffer"]
