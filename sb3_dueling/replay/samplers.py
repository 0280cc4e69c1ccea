"""Proportional prioritized sampling (Schaul et al. 2016)."""

import math
from typing import Any

import numpy as np

# Gives a transition with no TD error a non-zero probability.
ERROR_FLOOR = 1e-3
# A level costs a handful of NumPy calls whatever its width, so the tree is wide and shallow.
_BRANCH_COUNT = 32
_MAX_ROOT_COUNT = 1024
_ONES = np.ones(_BRANCH_COUNT)
_MAX_DEFERRED_UPDATES = 32


class SumTree:
    """Non-negative weights, with batched updates and batched search by cumulative weight."""

    def __init__(self, size: int) -> None:
        # Below the roots, a level has one row for each node of the level above.
        self._levels: list[np.ndarray] = []
        while size > _MAX_ROOT_COUNT:
            size = -(-size // _BRANCH_COUNT)
            self._levels.append(np.zeros((size, _BRANCH_COUNT)))
        self._roots = np.zeros(size)
        self._create_views()

    def _create_views(self) -> None:
        self.weights, *self._parents = (level.ravel() for level in (*self._levels, self._roots))

    def __getstate__(self) -> dict[str, object]:
        # Copying and pickling would detach the views from the levels.
        return {"_levels": self._levels, "_roots": self._roots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_views()

    def set_weights(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[indices] = weights
        for children, parents in zip(self._levels, self._parents, strict=True):
            indices = indices // _BRANCH_COUNT
            # Recomputed from the children, so that rounding errors do not accumulate.
            parents[indices] = children.take(indices, axis=0).dot(_ONES)

    def find_indices(self, quantiles: np.ndarray) -> np.ndarray:
        """The index at each fraction, in [0, 1), of the total weight. Never one of weight zero."""
        ends = self._roots.cumsum()
        # Rounding could move a target to the end of a node, and so into a next node of weight zero.
        shrink = 1 - 1e-12
        targets = quantiles * (ends[-1] * shrink)
        indices = ends.searchsorted(targets, side="right")
        remaining = ends[indices] - targets
        rows = np.arange(len(indices))
        for level in reversed(self._levels):
            ends = level.take(indices, axis=0).cumsum(axis=1)
            totals = ends[:, -1]
            targets = np.maximum(np.minimum(totals - remaining, totals * shrink), 0)
            child = (ends > targets[:, None]).argmax(axis=1)
            remaining = ends[rows, child] - targets
            indices = indices * _BRANCH_COUNT + child
        return indices


class Priorities:
    """
    Samples transitions in proportion to ``(|TD error| + ERROR_FLOOR) ** exponent``.

    :param size: Number of transitions
    :param exponent: The paper's alpha; 0 is uniform
    """

    # A tree update costs about the same for one index as for a hundred, so updates wait for the next draw.
    _stale_indices: tuple[np.ndarray, ...] = ()

    def __init__(self, size: int, exponent: float) -> None:
        self.exponent = exponent
        self.errors = np.zeros(size, dtype=np.float32)
        self.largest_error = 1.0
        self._tree = SumTree(size)

    def add(self, indices: np.ndarray) -> None:
        """Give new transitions the highest priority so far, so that each is replayed soon."""
        self._set_errors(indices, self.largest_error)

    def update(self, indices: np.ndarray, td_errors: np.ndarray) -> None:
        """A transition whose TD error is not finite keeps its priority."""
        indices, errors = np.array(indices).ravel(), np.abs(td_errors, dtype=np.float32).ravel()
        largest_error = float(errors.max(initial=0))
        if not math.isfinite(largest_error):
            self.update(indices[np.isfinite(errors)], errors[np.isfinite(errors)])
            return
        self._set_errors(indices, errors)
        self.largest_error = max(self.largest_error, largest_error)

    def _set_errors(self, indices: np.ndarray, errors: np.ndarray | float) -> None:
        self.errors[indices] = errors
        self._stale_indices += (indices,)
        if len(self._stale_indices) >= _MAX_DEFERRED_UPDATES:
            self._update_tree()

    def _update_tree(self) -> None:
        if self._stale_indices:
            indices, self._stale_indices = np.concatenate(self._stale_indices), ()
            self._tree.set_weights(indices, (self.errors.take(indices) + ERROR_FLOOR) ** self.exponent)

    def sample_indices(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """One draw from each of ``batch_size`` strata of equal priority mass."""
        self._update_tree()
        return self._tree.find_indices((np.arange(batch_size) + rng.random(batch_size)) / batch_size)

    def compute_weights(self, indices: np.ndarray, beta: float) -> np.ndarray:
        """The importance weights of the last draw, divided by their maximum."""
        priorities = self._tree.weights.take(indices)
        return ((priorities.min() / priorities) ** beta).astype(np.float32)
