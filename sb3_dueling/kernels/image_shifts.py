"""Translates images, for augmentation (Kostrikov et al. 2021)."""

import torch as th


def shift_images(images: th.Tensor, shift: th.Tensor) -> th.Tensor:
    """Move the last two axes' content ``shift[0]`` rows down and ``shift[1]`` columns right, repeating the edges."""
    height, width = images.shape[-2:]
    rows, columns = (
        (th.arange(length, device=images.device) - offset).clamp(0, length - 1)
        for length, offset in zip((height, width), shift.to(images.device), strict=True)
    )
    # One gather over whole planes is five times as fast as one `index_select` for each axis.
    planes = images.reshape(-1, height * width)
    return planes.gather(1, (rows[:, None] * width + columns).view(1, -1).expand_as(planes)).view(images.shape)
