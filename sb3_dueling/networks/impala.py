"""The residual network of IMPALA (Espeholt et al. 2018), as a features extractor."""

from numbers import Integral

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dueling.kernels.convolutions import Convolutions

_STAGE_CHANNEL_COUNTS = (16, 32, 32)


def _create_convolution(input_count: int, output_count: int) -> nn.Conv2d:
    return nn.Conv2d(input_count, output_count, 3, padding=1)


class ResidualBlock(nn.Sequential):
    """Adds the output of its layers to their input."""

    def forward(self, images: th.Tensor) -> th.Tensor:
        return images + super().forward(images)


def _create_residual_block(channel_count: int) -> ResidualBlock:
    first, second = (_create_convolution(channel_count, channel_count) for _ in range(2))
    return ResidualBlock(nn.ReLU(), first, nn.ReLU(), second)


class ImpalaCNN(BaseFeaturesExtractor):
    """
    Three stages of a convolution, a max pooling that halves the image and two residual blocks; then a dense layer.

    :param observation_space: Of images, channels first
    :param features_dim: Width of the dense layer
    :param normalized_image: Whether the images are already floats, as for ``NatureCNN``
    :param width: Multiplies the stages' 16, 32 and 32 channels
    """

    def __init__(
        self, observation_space: spaces.Box, features_dim: int = 512, normalized_image: bool = False, width: int = 1
    ) -> None:
        if not is_image_space(observation_space, normalized_image=normalized_image):
            raise ValueError(f"ImpalaCNN requires uint8 images with bounds 0 and 255, got {observation_space}.")
        if not isinstance(width, Integral) or width < 1:
            raise ValueError(f"width must be an integer >= 1, got {width!r}.")
        super().__init__(observation_space, features_dim)
        channel_count, row_count, column_count = observation_space.shape
        layers: list[nn.Module] = []
        for output_count in (width * count for count in _STAGE_CHANNEL_COUNTS):
            layers += [_create_convolution(channel_count, output_count), nn.MaxPool2d(3, stride=2, padding=1)]
            layers += [_create_residual_block(output_count), _create_residual_block(output_count)]
            channel_count, row_count, column_count = output_count, -(-row_count // 2), -(-column_count // 2)
        self.cnn: Convolutions = Convolutions(*layers, nn.ReLU(), nn.Flatten())
        input_count = channel_count * row_count * column_count
        self.linear: nn.Sequential = nn.Sequential(nn.Linear(input_count, features_dim), nn.ReLU())

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(images))
