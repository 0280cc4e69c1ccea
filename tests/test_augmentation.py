from copy import deepcopy

import numpy as np
import pytest
import torch as th
from helpers import flatten_parameters, make_model
from hypothesis import given
from hypothesis import strategies as st
from test_learner import create_learner, sample_batch

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.augmentation import ImageAugmenter
from sb3_dueling.kernels.image_shifts import shift_images


def pad_and_crop(images, down, right):
    margin, (height, width) = 8, images.shape[-2:]
    padded = np.pad(images, [(0, 0), (0, 0), (margin, margin), (margin, margin)], "edge")
    return padded[..., margin - down :, margin - right :][..., :height, :width]


@given(st.integers(-8, 8), st.integers(-8, 8))
def test_shift_matches_padding_and_cropping(down, right):
    images = np.random.default_rng(0).integers(256, size=(2, 3, 9, 11), dtype=np.uint8)
    shifted = shift_images(th.tensor(images), th.tensor([down, right]))
    np.testing.assert_array_equal(shifted, pad_and_crop(images, down, right))


def test_batch_takes_every_shift_and_only_observed_images_change():
    model = make_model("dict").learn(24)
    batch, augmenter, rng = sample_batch(model, 4), ImageAugmenter(model.observation_space), np.random.default_rng(0)
    batches = [augmenter.shift_batch(batch, 1, rng) for _ in range(80)]
    assert {tuple(each.image_shift.tolist()) for each in batches} == {(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)}
    for shifted in batches:
        expected = pad_and_crop(batch.observations["image"].numpy(), *shifted.image_shift.tolist())
        np.testing.assert_array_equal(shifted.observations["image"], expected)
        assert shifted.observations["vector"] is batch.observations["vector"]
        assert shifted.next_observations is batch.next_observations


@pytest.mark.parametrize("batch_size", [2, 8], ids=["dense", "sparse"])
@pytest.mark.parametrize("shift", [(3, -2), (-3, 1)])
def test_network_sees_shifted_centered_images(shift, batch_size):
    model = make_model("image", learning_starts=100, policy_kwargs={"blank_rows": 10}).learn(108)
    batch, network = sample_batch(model, batch_size), deepcopy(model.q_net)
    centered = network.features_extractor.input_normalizers[0](batch.observations).numpy()
    with th.no_grad():
        features = network.features_extractor.forward(th.tensor(pad_and_crop(centered, *shift)))
        advantages = network.q_net(features)
        expected = network.value_net(features) + advantages - advantages.mean(1, keepdim=True)

    batch = batch._replace(
        observations=th.tensor(pad_and_crop(batch.observations.numpy(), *shift)), image_shift=th.tensor(shift)
    )
    result = create_learner(model).compute_gradients(batch, batch.returns, None)
    th.testing.assert_close(result.q_values, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("centre_images", [True, False])
def test_shifted_training_is_seeded_and_saved(centre_images):
    models = [
        make_model("image", max_image_shift=shift, policy_kwargs={"centre_images": centre_images}).learn(32)
        for shift in (2, 2, 0)
    ]
    first, second, unshifted = map(flatten_parameters, models)
    assert th.equal(first, second) and not th.equal(first, unshifted)
    models[0].save("model")
    assert DuelingDoubleDQN.load("model").max_image_shift == 2


@pytest.mark.parametrize(
    ("kind", "shift", "message"),
    [("vector", 1, "requires uint8 image"), ("image", 36, "side of 36, got 36"), ("image", -1, "integer >= 0")],
)
def test_invalid_shift_raises(kind, shift, message):
    with pytest.raises(ValueError, match=message):
        make_model(kind, max_image_shift=shift)
