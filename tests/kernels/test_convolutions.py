import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_dueling.kernels.convolutions import Convolutions
from sb3_dueling.kernels.sparse_images import sparsify_images


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(36, 90), st.integers(36, 90)),
    batch_size=st.integers(1, 4),
    dot_count=st.integers(0, 12),
    is_channels_last=st.booleans(),
    blank_rows=st.integers(0, 20),
    seed=st.integers(0, 1000),
)
def test_sparse_outputs_and_gradients_match_dense(shape, batch_size, dot_count, is_channels_last, blank_rows, seed):
    rng = np.random.default_rng(seed)
    th.manual_seed(seed)
    background = rng.integers(256, size=shape, dtype=np.uint8)
    images = np.stack([background] * batch_size)
    images.flat[rng.integers(images.size, size=dot_count)] = rng.integers(256, size=dot_count)
    if is_channels_last:
        images = images.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    # In double precision no ReLU flips on rounding alone.
    reference = NatureCNN(spaces.Box(0, 255, shape, np.uint8), 1).cnn.double()
    sparse_images = sparsify_images(images, background, 1 / 64, blank_rows)
    output = Convolutions(*reference)(sparse_images._replace(cells=sparse_images.cells.double()))
    centered = (images.astype(float) - background) / 64
    centered[:, :, :blank_rows] = 0
    expected = reference(th.tensor(centered))
    th.testing.assert_close(output, expected)
    direction, parameters = th.randn_like(expected), list(reference.parameters())
    th.testing.assert_close(*(th.autograd.grad(result, parameters, direction) for result in (output, expected)))


def test_mostly_changed_images_stay_dense():
    images = np.random.default_rng(0).integers(256, size=(8, 1, 84, 84), dtype=np.uint8)
    assert sparsify_images(images, np.zeros((1, 84, 84), np.uint8), 1, 0) is None


@pytest.mark.parametrize(
    ("index", "layer", "expected"),
    [(1, nn.ELU(), True), (1, nn.BatchNorm2d(32), False), (2, nn.Conv2d(32, 64, 4, 2, padding=1), False)],
)
def test_sparse_support_depends_on_layers(index, layer, expected):
    stack = Convolutions(*NatureCNN(spaces.Box(0, 255, (1, 36, 36), np.uint8), 1).cnn)
    stack[index] = layer
    assert stack.supports_sparse_images() is expected
