"""Represents each Q-value as the mean of a histogram, for the HL-Gauss loss (Farebrother et al. 2024)."""

import torch as th
from torch import nn


class ValueHistogram(nn.Module):
    """``bin_count`` equal bins from ``-limit`` to ``limit``, in units of the value scale."""

    edges: th.Tensor
    centers: th.Tensor

    def __init__(self, bin_count: int, limit: float) -> None:
        super().__init__()
        edges = th.linspace(-limit, limit, bin_count + 1)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("centers", (edges[1:] + edges[:-1]) / 2, persistent=False)

    def forward(self, logits: th.Tensor) -> th.Tensor:
        """The mean of each histogram along the last axis."""
        return (logits.softmax(-1) * self.centers).sum(-1)
