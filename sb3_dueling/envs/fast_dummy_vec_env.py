"""``DummyVecEnv`` without the deep copies that take half of a cheap env's step."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE_TYPES = frozenset((bool, int, float, str, type(None)))


class FastDummyVecEnv(DummyVecEnv):
    """Its results equal ``DummyVecEnv``'s, and likewise share no memory with the envs."""

    def step_wait(self) -> VecEnvStepReturn:
        infos = []
        for index, env in enumerate(self.envs):
            observation, self.buf_rews[index], terminated, truncated, info = env.step(self.actions[index])
            info = {key: value if type(value) in _IMMUTABLE_TYPES else deepcopy(value) for key, value in info.items()}
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_dones[index] = is_done = terminated or truncated
            if is_done:
                info["terminal_observation"] = deepcopy(observation)
                observation, self.reset_infos[index] = env.reset()
            self._save_obs(index, observation)
            infos.append(info)
        self.buf_infos = infos.copy()
        arrays: dict[Any, np.ndarray] = self.buf_obs
        observations = arrays[None].copy() if None in arrays else {key: array.copy() for key, array in arrays.items()}
        return observations, self.buf_rews.copy(), self.buf_dones.copy(), infos


def get_fast_view(env: VecEnv) -> VecEnv:
    """For a plain ``DummyVecEnv``, a faster object with the same attribute dict. Any other env is returned as it is."""
    if type(env) is not DummyVecEnv or env.keys[0] == 0:  # A Tuple space's keys are indices.
        return env
    view = object.__new__(FastDummyVecEnv)
    view.__dict__ = vars(env)
    return view
