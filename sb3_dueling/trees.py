"""Treats a plain observation and each entry of a Dict observation alike. Also takes observation spaces."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces


def _get_children(tree: Any) -> dict[str, Any] | None:
    # Arrays are tested first, because an instance check on an abstract base class is slow.
    if type(tree) is np.ndarray or type(tree) is th.Tensor:
        return None
    if isinstance(tree, spaces.Space) and isinstance(tree, spaces.Dict):
        return tree.spaces
    return tree if isinstance(tree, dict) else None


def get_leaves(tree: Any) -> list[Any]:
    children = _get_children(tree)
    return [tree] if children is None else list(children.values())


def map_leaves(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Apply ``function`` to the leaves that share a key, in the order of ``tree``."""
    children = _get_children(tree)
    if children is None:
        return function(tree, *other_trees)
    return {key: function(leaf, *[other[key] for other in other_trees]) for key, leaf in children.items()}
