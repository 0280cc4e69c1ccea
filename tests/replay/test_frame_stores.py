import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from replay_helpers import assert_same_content, fill_buffer, load_buffer, make_buffer, save_buffer

from sb3_dueling.replay.adapters import adapt_buffer
from sb3_dueling.replay.frame_stores import CompressedFrameStore, DeviceFrameStore

NOISE = np.random.default_rng(0).integers(256, size=(1000, 32, 32), dtype=np.uint8)


def add_observations(get_observation, step_count=400, size=200):
    """Fill a buffer with one episode of ``get_observation(step)``, and return its frame pool."""
    buffer = make_buffer(spaces.Box(0, 255, get_observation(0).shape, np.uint8), size, 1)
    for step in range(step_count):
        buffer.add(get_observation(step), get_observation(step + 1), 0, 0, False, [{}])
    for step in range(step_count - size, step_count):
        np.testing.assert_array_equal(buffer.observations[step % size, 0], get_observation(step))
    return buffer.observations.pool


@pytest.mark.parametrize(
    ("get_observation", "expected_count"),
    [
        (lambda step: NOISE[step : step + 4], 200 + 4),
        (lambda step: NOISE[step : step + 4][::-1], 200 + 4),
        (lambda step: NOISE[2 * step : 2 * step + 4], 400 + 4),
        (lambda step: NOISE[2 * step : 2 * step + 2], 400 + 2),
        (lambda step: NOISE[[step, step + 1, -1]], 200 + 3),
        (lambda step: NOISE[[step, step, step]], 200 + 1),
    ],
    ids=["stack", "newest first", "two channels stacked", "two channels", "constant plane", "equal planes"],
)
def test_each_frame_is_stored_once_and_freed_with_its_last_transition(get_observation, expected_count):
    assert add_observations(get_observation).frame_count == expected_count


def test_incompressible_frames_cost_their_size():
    pool = add_observations(lambda step: NOISE[step : step + 4])
    assert pool.host_byte_count / pool.frame_count < 1024 + 64


def test_dictionary_removes_incompressible_background():
    frames = NOISE[[0] * 500]
    frames[np.arange(500), np.arange(500) % 32, np.arange(500) // 32] += 1
    pool = add_observations(lambda step: frames[step : step + 4], step_count=200)
    assert pool.host_byte_count / pool.frame_count < 128


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return th.device(request.param)


@pytest.fixture
def make_device_buffer(device):
    def make(*arguments, **options):
        buffer = fill_buffer(make_buffer(*arguments, device=device, **options), 2)
        buffer.frame_device = device
        buffer.transitions(np.arange(1))
        return buffer

    return make


def make_host_buffer(*arguments, **options):
    return fill_buffer(make_buffer(*arguments, **options), 2)


def get_store(buffer):
    (pool,) = buffer.frame_pools
    return pool.store


@pytest.mark.parametrize("space", ["image", "dict", spaces.Box(0, 255, (2, 17, 17), np.float32)], ids=str)
def test_device_store_gives_host_batches(space, device, make_device_buffer):
    buffers = make_device_buffer(space, n_steps=3), make_host_buffer(space, n_steps=3)
    batches = [[], []]
    # Nothing is read back in this loop, so on CUDA the host runs ahead of the transfers.
    for seed in range(30):
        for buffer, buffer_batches in zip(buffers, batches, strict=True):
            batch = adapt_buffer(fill_buffer(buffer, 3, seed=seed)).sample(16, None, 0.9, 3, 1.0)
            buffer_batches.append(batch._asdict())
    th.testing.assert_close(*batches, rtol=0, atol=0, check_device=False)
    images = batches[0][-1]["next_observations"]
    assert (images["image"] if space == "dict" else images).device.type == device.type
    assert type(get_store(buffers[0])) is DeviceFrameStore


def add_unstacked_frames(buffer):
    """Six new frames a transition, where the first steps had one."""
    for step in range(len(NOISE) // 3):
        obs, next_obs = NOISE[3 * step : 3 * step + 3].reshape(2, 2, 3, 16, 16)
        buffer.add(obs, next_obs, [0, 0], 0, False, [{}, {}])
    return buffer


def test_device_store_grows(make_device_buffer):
    buffer = add_unstacked_frames(make_device_buffer())
    assert type(get_store(buffer)) is DeviceFrameStore
    assert_same_content(buffer, add_unstacked_frames(make_host_buffer()))


def test_device_store_uploads_pending_frames_without_sampling(make_device_buffer, monkeypatch):
    monkeypatch.setattr("sb3_dueling.replay.frame_stores._MAX_TRANSFER_BYTES", 1000)
    buffer = fill_buffer(make_device_buffer(), 30)
    assert len(get_store(buffer)._pending_frames) < 10
    assert_same_content(buffer, fill_buffer(make_host_buffer(), 30))


def test_frames_return_to_host_if_device_store_cannot_grow(device, make_device_buffer, monkeypatch):
    buffer = make_device_buffer()
    monkeypatch.setattr(DeviceFrameStore, "_allocate_frames", Mock(side_effect=th.OutOfMemoryError))
    assert_same_content(add_unstacked_frames(buffer), add_unstacked_frames(make_host_buffer()))
    assert type(get_store(buffer)) is CompressedFrameStore
    assert buffer.sample(2).observations.device.type == device.type


def test_frames_stay_on_host_if_device_is_too_small(device, make_device_buffer, monkeypatch):
    if device.type == "cuda":
        # 40 transitions need about 30,000 bytes.
        monkeypatch.setattr(th.cuda, "mem_get_info", lambda device: (40_000, 10**9))
    else:
        monkeypatch.setattr(DeviceFrameStore, "_allocate_frames", Mock(side_effect=th.OutOfMemoryError))
    buffer = make_device_buffer()
    assert type(get_store(buffer)) is CompressedFrameStore
    assert_same_content(buffer, make_host_buffer())


def test_device_store_is_not_allocated_before_first_sample(device):
    buffer = make_buffer(device=device)
    buffer.frame_device = device
    assert type(get_store(fill_buffer(buffer, 5))) is CompressedFrameStore


def test_device_store_created_in_inference_mode_accepts_frames(make_device_buffer):
    with th.inference_mode():
        buffer = make_device_buffer()
    assert_same_content(fill_buffer(buffer, 3), fill_buffer(make_host_buffer(), 3))


def test_device_store_is_saved_copied_and_indexed(make_device_buffer):
    buffer, expected = fill_buffer(make_device_buffer(), 150), fill_buffer(make_host_buffer(), 150)
    assert_same_content(load_buffer(save_buffer(buffer), make_buffer()), expected)
    duplicate = copy.deepcopy(buffer)
    assert (type(get_store(duplicate)), type(get_store(buffer))) == (CompressedFrameStore, DeviceFrameStore)
    assert_same_content(duplicate, expected)
    np.testing.assert_array_equal(buffer.observations, expected.observations)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_add_and_sample_do_not_synchronize_stream():
    adapter = adapt_buffer(fill_buffer(make_buffer(device="cuda"), 2))
    adapter.set_frame_device(th.device("cuda"))
    adapter.sample(4, None, 0.9, 1, 1.0)
    th.cuda.set_sync_debug_mode("error")
    try:
        add_unstacked_frames(adapter.buffer)
        batch = adapter.sample(4, None, 0.9, 1, 1.0)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert batch.observations.is_cuda and batch.actions.is_cpu
