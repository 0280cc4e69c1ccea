"""Converts SB3's replay buffers to ``CompactReplayBuffer``."""

from operator import itemgetter

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_dueling.replay.buffer import CompactReplayBuffer, get_chronological_positions
from sb3_dueling.trees import get_leaves, map_leaves

SB3_BUFFER_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def copy_sb3_transitions(source: ReplayBuffer, buffer: CompactReplayBuffer) -> None:
    """Add the transitions of ``source`` to ``buffer``, oldest first."""
    steps = get_chronological_positions(source)
    if source.optimize_memory_usage and source.full:
        steps = steps[1:]  # The newest next observation has overwritten the oldest observation.
    previous_next_obs = None
    for step in steps:
        obs = map_leaves(itemgetter(step), source.observations)
        if source.optimize_memory_usage:
            next_obs = source.observations[(step + 1) % source.buffer_size]
        else:
            next_obs = map_leaves(itemgetter(step), source.next_observations)
        infos = [{"TimeLimit.truncated": timeout} for timeout in source.timeouts[step]]
        # The transitions are stored ones already, so a subclass's `add` must not process them again.
        CompactReplayBuffer.add(
            buffer, obs, next_obs, source.actions[step], source.rewards[step], source.dones[step], infos
        )
        if previous_next_obs is not None:
            # SB3 does not record where a `learn` call reset the env, so a discontinuity ends the n-step windows.
            for is_equal in get_leaves(map_leaves(lambda first, second: first == second, obs, previous_next_obs)):
                buffer.continues[buffer.pos - 2] &= is_equal.reshape(buffer.n_envs, -1).all(axis=1)
        previous_next_obs = next_obs
    buffer.end_episodes()
