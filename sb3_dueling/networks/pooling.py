"""Pools a CNN's maps over their positions, so that what is learned at one position applies to the others."""

import torch as th
from torch import nn
from torch.nn import functional as F


class PositionPooling(nn.Module):
    """
    A 1×1 convolution with a bias for each position, and each output channel's maximum over the positions.

    The biases let a channel prefer a region, through which the network still learns absolute positions.
    """

    def __init__(self, channel_count: int, position_count: int, output_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.kaiming_normal_(th.empty(output_count, channel_count)))
        # Flat, because Muon takes any matrix for a weight.
        self.bias = nn.Parameter(th.zeros(position_count * output_count))

    def forward(self, flat_maps: th.Tensor) -> th.Tensor:
        output_count, channel_count = self.weight.shape
        columns = flat_maps.unflatten(1, (channel_count, -1)).transpose(1, 2).contiguous()
        outputs = F.linear(columns, self.weight).add_(self.bias.view(-1, output_count))
        # With channels last, this kernel is faster than `amax`'s backward pass and than `max`'s forward pass.
        maxima = F.max_pool2d(outputs.unsqueeze(2).permute(0, 3, 1, 2), (columns.shape[1], 1)).flatten(1)
        # Maxima are mostly positive, and their common offset would dominate the next layer's input.
        return maxima - maxima.mean(1, keepdim=True)
