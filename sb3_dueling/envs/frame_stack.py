"""Frame stacks that are channels-last in shape and frame-major in memory, so that a frame is one contiguous block."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_wrapper


def use_frame_major_layout(env: VecEnv) -> None:
    """Give the channels-last ``VecFrameStack`` of ``env``, if any, a frame-major layout. No shape or value changes."""
    stacker = unwrap_vec_wrapper(env, VecFrameStack)
    if stacker is not None and isinstance(stacker.observation_space, spaces.Box):
        stack = stacker.stacked_obs
        if stack.stacked_obs.ndim == 4 and not stack.channels_first:
            stack.stacked_obs = np.moveaxis(np.moveaxis(stack.stacked_obs, -1, 1).copy(), 1, -1)


class GrayscaleFrameStack(VecFrameStack):
    """A frame-major ``VecFrameStack`` of ``(height, width, 1)`` frames, which shifts them without ``np.roll``."""

    def __init__(self, venv: VecEnv, n_stack: int) -> None:
        super().__init__(venv, n_stack, channels_order="last")
        use_frame_major_layout(self)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        frames, rewards, dones, infos = self.venv.step_wait()
        assert isinstance(frames, np.ndarray)
        stack = self.stacked_obs
        if np.count_nonzero(dones):
            observations, infos = stack.update(frames, dones, infos)
            return observations, rewards, dones, infos
        observations = np.empty_like(stack.stacked_obs)
        observations[..., :-1] = stack.stacked_obs[..., 1:]
        observations[..., -1:] = frames
        stack.stacked_obs = observations
        return observations, rewards, dones, infos
