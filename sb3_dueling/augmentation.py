"""Random shifts of the images that the gradient is computed on."""

from itertools import compress

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dueling.kernels.image_shifts import shift_images
from sb3_dueling.replay.batch import Batch
from sb3_dueling.trees import get_leaves, map_leaves


class ImageAugmenter:
    """Shifts all images of a batch alike, so that they still share one background."""

    def __init__(self, space: spaces.Space) -> None:
        # SB3 scans an image space's bounds on every call.
        self._image_flags = map_leaves(is_image_space, space)
        leaves = compress(get_leaves(space), get_leaves(self._image_flags))
        self._sides = [side for leaf in leaves for side in leaf.shape[1:]]

    def check_shift(self, max_shift: int) -> None:
        if max_shift and not self._sides:
            raise ValueError(f"max_image_shift={max_shift} requires uint8 image observations.")
        if max_shift and max_shift >= min(self._sides):
            raise ValueError(f"max_image_shift must be below the images' side of {min(self._sides)}, got {max_shift}.")

    def shift_batch(self, batch: Batch, max_shift: int, rng: np.random.Generator) -> Batch:
        """``next_observations`` stay as they are, so the shift adds no noise to the targets."""
        shift = th.from_numpy(rng.integers(-max_shift, max_shift, 2, endpoint=True))
        observations = map_leaves(
            lambda is_image, leaf: shift_images(leaf, shift) if is_image else leaf,
            self._image_flags,
            batch.observations,
        )
        return batch._replace(observations=observations, image_shift=shift)
