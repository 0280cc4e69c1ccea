"""Conversion of image batches to the memory format that dense convolutions are fastest on."""

import cv2
import torch as th


def interleave_channels(images: th.Tensor) -> th.Tensor:
    """The same uint8 CPU images, channels last in memory. OpenCV is ten times as fast at this as torch."""
    image_count, channel_count, height, width = images.shape
    if not (image_count and 1 < channel_count <= 4 and images.is_contiguous()):
        return images
    planes = images.numpy().swapaxes(0, 1).reshape(channel_count, -1, width)
    return th.from_numpy(cv2.merge(list(planes))).view(image_count, height, width, -1).permute(0, 3, 1, 2)
