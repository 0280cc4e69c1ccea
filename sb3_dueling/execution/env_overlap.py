"""Trains between the two halves of an env step, so that emulators or a GPU work at the same time as Python."""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from stable_baselines3.dqn.policies import QNetwork

from sb3_dueling.networks.inspection import has_large_convolutions


def supports_env_overlap(env: VecEnv, network: QNetwork, is_update_asynchronous: bool) -> bool:
    """Whether the update or the env step runs outside the calling thread, and takes long enough to matter."""
    is_asynchronous = is_update_asynchronous or getattr(env, "steps_asynchronously", False)
    return is_asynchronous and has_large_convolutions(network)


class OverlappedEnv(VecEnvWrapper):
    """Runs a deferred call after the next actions were chosen and sent, and before their result is awaited."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.deferred_call: Callable[[], None] | None = None

    def run_deferred_call(self) -> None:
        call, self.deferred_call = self.deferred_call, None
        if call is not None:
            call()

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        self.step_async(actions)
        try:
            self.run_deferred_call()
        finally:
            # Even after an error, the env must not be left in the middle of a step.
            result = self.step_wait()
        return result
