"""How much memory a study's runs need, and so how many may run at a time."""

import inspect
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import closing
from itertools import accumulate
from typing import cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling.analysis.study.plan import Job
from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.envs.action_masks import find_mask_source
from sb3_dueling.exploration import EpsilonGreedy
from sb3_dueling.replay import CompactReplayBuffer
from sb3_dueling.trees import get_leaves
from sb3_dueling.zoo.recipes import ALGORITHM_NAME
from sb3_dueling.zoo.run_directory import make_recipe_env

#: A process with torch, the zoo, its envs and a model, without the replay buffer
PROCESS_BYTES = 700_000_000
_SAMPLE_STEPS = 512
# A trained agent reaches screens that differ more from the first ones, and so compress less.
_FRAME_SIZE_MARGIN = 1.5


def estimate_run_bytes(job: Job) -> int:
    """The peak memory of a run: the process, and as much of the replay buffer as its timesteps fill."""
    from rl_zoo3 import ALGOS

    algorithm = DuelingDoubleDQN if job.algo == ALGORITHM_NAME else ALGOS[job.algo]
    if not issubclass(algorithm, OffPolicyAlgorithm):
        return PROCESS_BYTES
    buffer_size = job.config.get("buffer_size", inspect.signature(algorithm).parameters["buffer_size"].default)
    transition_count = int(min(buffer_size, job.config["n_timesteps"]))
    try:
        with closing(BaseAlgorithm._wrap_env(make_recipe_env(job.env_id, job.config, job.get_env_kwargs()))) as env:
            if algorithm is DuelingDoubleDQN and job.config.get("replay_buffer_class") is None:
                transition_bytes = _measure_compact_transition(env)
            else:
                transition_bytes = _get_observation_bytes(env) * (1 if job.config.get("optimize_memory_usage") else 2)
    except Exception:  # The run reports an env's error itself, without stopping the other runs.
        return PROCESS_BYTES
    return PROCESS_BYTES + int(transition_count * transition_bytes)


def _measure_compact_transition(env: VecEnv) -> float:
    """How well frames compress depends on the env, so images are sampled by random actions."""
    buffer = CompactReplayBuffer(_SAMPLE_STEPS, env.observation_space, env.action_space, "cpu")
    if buffer.frame_pools:
        observations = env.reset()
        mask_source = find_mask_source(env)
        masks = None if mask_source is None else mask_source.read(env, observations)
        explorer = EpsilonGreedy(cast(spaces.Discrete, env.action_space), np.random.default_rng(0))
        for _ in range(_SAMPLE_STEPS):
            actions = explorer.select_random_actions(1, masks, 1)
            next_observations, rewards, dones, infos = env.step(actions)
            buffer.add(observations, next_observations, actions, rewards, dones, infos)  # type: ignore[arg-type]
            observations = next_observations
            masks = None if mask_source is None else mask_source.read(env, observations, infos, dones)
    return buffer.estimate_full_bytes() / _SAMPLE_STEPS * (_FRAME_SIZE_MARGIN if buffer.frame_pools else 1)


def _get_observation_bytes(env: VecEnv) -> int:
    return sum(np.empty(space.shape, space.dtype).nbytes for space in get_leaves(env.observation_space))


def count_runs_that_fit(run_bytes: Iterable[int], available_bytes: int) -> int:
    """The most runs that fit together, whichever they are. At least 1, since a run checks its own buffer."""
    return max(bisect_right(list(accumulate(sorted(run_bytes, reverse=True))), available_bytes), 1)
