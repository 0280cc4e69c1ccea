import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import BanditEnv, flatten_parameters, make_stacked_sprite_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch.nn import functional as F

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.analysis import export_onnx
from sb3_dueling.execution import engine
from sb3_dueling.execution.eager import EagerExecutor
from sb3_dueling.execution.graph import GraphExecutor
from sb3_dueling.execution.threaded import ThreadedExecutor
from sb3_dueling.networks.impala import ImpalaCNN


def train_model(device="cpu", **options):
    policy_kwargs = {"optimizer_kwargs": {"eps": 1e-3}, "features_extractor_kwargs": {"features_dim": 16}} | options
    settings = {"learning_starts": 20, "batch_size": 4, "buffer_size": 100, "exploration_final_eps": 1, "seed": 0}
    settings |= {"learning_rate": 1e-3, "double_q": False, "device": device, "cuda_fast_path": True}
    return DuelingDoubleDQN("ImpalaPolicy", make_stacked_sprite_env(), policy_kwargs=policy_kwargs, **settings).learn(
        52
    )


@pytest.mark.parametrize(("shape", "width"), [((4, 84, 84), 1), ((3, 9, 14), 2)])
def test_features_match_reference(shape, width):
    extractor, images = ImpalaCNN(spaces.Box(0, 255, shape, np.uint8), width=width), th.rand(4, *shape)
    parameters = extractor.parameters()

    def convolve(inputs):
        return F.conv2d(inputs, next(parameters), next(parameters), padding=1)

    maps = images
    for channel_count in (16, 32, 32):
        maps = F.max_pool2d(convolve(maps), 3, 2, 1)
        for _ in range(2):
            maps = maps + convolve(convolve(maps.relu()).relu())
        assert maps.shape[1] == width * channel_count
    th.testing.assert_close(extractor(images), F.linear(maps.relu().flatten(1), *parameters).relu())


def test_policy_learns_sprite_position():
    def draw_sprite(rng):
        image, lane, row = np.full((1, 16, 16), 50, np.uint8), rng.integers(2), rng.integers(2, 12)
        image[:, row : row + 3, 2 + 8 * lane : 5 + 8 * lane] = 255
        return image, lane

    env = BanditEnv(spaces.Box(0, 255, (1, 16, 16), np.uint8), 2, draw_sprite)
    settings = {"learning_rate": 5e-4, "batch_size": 16, "buffer_size": 1000, "train_freq": 2, "seed": 0}
    model = DuelingDoubleDQN("ImpalaPolicy", env, exploration_final_eps=0.5, device="cpu", **settings).learn(200)
    assert evaluate_policy(model, model.get_env(), 30)[0] == 1
    assert model.q_net.net_arch == []


@pytest.mark.parametrize("executor_class", [GraphExecutor, ThreadedExecutor])
def test_executor_matches_eager_executor(executor_class, two_threads, monkeypatch):
    parameters = []
    for selected_class in (executor_class, EagerExecutor):
        monkeypatch.setattr(engine, "select_executor", lambda *_, selected=selected_class: (selected, None))
        parameters.append(flatten_parameters(train_model(layer_norm=True)))
    th.testing.assert_close(*parameters, atol=1e-4, rtol=0)


def test_training_on_device_matches_cpu(device):
    th.testing.assert_close(*(flatten_parameters(train_model(name)) for name in (device, "cpu")), atol=2e-4, rtol=0)


def test_loaded_and_exported_models_keep_values():
    import onnxruntime

    model = train_model(separate_streams=True, layer_norm=True, blank_rows=2)
    observations, expected = model._last_obs, model.predict_values(model._last_obs).q
    model.save("model")
    export_onnx(model, "agent.onnx")
    loaded = DuelingDoubleDQN.load("model", device="cpu")
    np.testing.assert_array_equal(loaded.predict_values(observations).q, expected)
    assert [loaded.predict(observations, deterministic=True)[0] for _ in range(8)] == [expected.argmax()] * 8
    q_values, _ = onnxruntime.InferenceSession("agent.onnx").run(None, {"obs": np.moveaxis(observations, 1, -1)})
    np.testing.assert_allclose(q_values, expected, atol=1e-4)


def test_vector_observations_raise():
    with pytest.raises(ValueError, match="ImpalaCNN requires uint8 images"):
        DuelingDoubleDQN("ImpalaPolicy", gym.make("CartPole-v1"))


def test_invalid_width_raises():
    with pytest.raises(ValueError, match="width must be an integer >= 1, got 0"):
        train_model(features_extractor_kwargs={"width": 0})
