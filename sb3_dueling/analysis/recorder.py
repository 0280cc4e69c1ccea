"""Records what ``explain`` shows of an evaluation's steps."""

from collections.abc import Sequence
from compression import zstd
from operator import itemgetter

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs
from tqdm import tqdm

from sb3_dueling.analysis.attribution import Steps
from sb3_dueling.trees import map_leaves

SAMPLE_SIZE = 1000


def stack_steps(steps: Sequence[Steps]) -> Steps:
    return Steps._make(map_leaves(lambda *rows: np.stack(rows), *column) for column in zip(*steps, strict=True))


class Recorder:
    """
    Counts the actions of all steps, and keeps a uniform sample of them and the first env's first steps.

    Screens are kept compressed, since the video's scales are known only at the end.
    """

    def __init__(self, env: VecEnv, video_step_count: int, seed: int, bar: tqdm) -> None:
        assert isinstance(env.action_space, spaces.Discrete)
        self.env, self.video_step_count, self.bar = env, video_step_count, bar
        self.has_images = is_image_space(env.observation_space)
        #: For each action, the steps at which it was taken, and at which it was legal
        self.action_counts, self.legal_counts = np.zeros((2, env.action_space.n), int)
        self.sampled_steps: list[Steps] = []
        self.video_steps: list[Steps] = []
        self.screen_shape: tuple[int, ...] | None = None
        self._screens: list[bytes] = []
        self._rng, self._step_count = np.random.default_rng(seed), 0

    def record_step(
        self, observations: VecEnvObs, q_values: np.ndarray, action_indices: np.ndarray, is_active: np.ndarray
    ) -> None:
        def copy_step(index: int) -> Steps:
            observation = map_leaves(np.array, map_leaves(itemgetter(index), observations))
            return Steps(observation, q_values[index].copy(), action_indices[index])

        self.bar.update(int(is_active.sum()))
        np.add.at(self.action_counts, action_indices[is_active], 1)
        self.legal_counts += (q_values[is_active] > -np.inf).sum(0)
        for index in () if self.has_images else is_active.nonzero()[0]:
            # Reservoir sampling
            self._step_count += 1
            if self._step_count <= SAMPLE_SIZE:
                self.sampled_steps.append(copy_step(index))
            elif (slot := self._rng.integers(self._step_count)) < SAMPLE_SIZE:
                self.sampled_steps[slot] = copy_step(index)
        if is_active[0] and len(self.video_steps) < self.video_step_count:
            self.video_steps.append(copy_step(0))
            if self.env.render_mode == "rgb_array":
                self._record_screen(self.env.env_method("render", indices=0)[0])
            elif self.has_images:
                self._record_screen(_get_latest_frame(self.video_steps[-1].observations))

    def _record_screen(self, screen: np.ndarray) -> None:
        self.screen_shape = screen.shape
        self._screens.append(zstd.compress(screen.astype(np.uint8).tobytes(), 1))

    def get_screen(self, step: int) -> np.ndarray | None:
        if self.screen_shape is None:
            return None
        return np.frombuffer(zstd.decompress(self._screens[step]), np.uint8).reshape(self.screen_shape)


def _get_latest_frame(image: np.ndarray) -> np.ndarray:
    return (image if len(image) == 3 else image[[-1, -1, -1]]).transpose(1, 2, 0)
