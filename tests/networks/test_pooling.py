import numpy as np
import pytest
import torch as th
from helpers import PONG, flatten_parameters, make_model
from torch.nn import functional as F

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.analysis import export_onnx
from sb3_dueling.execution import engine
from sb3_dueling.execution.eager import EagerExecutor
from sb3_dueling.execution.graph import GraphExecutor
from sb3_dueling.execution.threaded import ThreadedExecutor
from sb3_dueling.networks.pooling import PositionPooling


def make_pooled_model(pooled_channels=8, device="cpu", **options):
    extractor_kwargs = {"width": 0.25, "features_dim": 16, "pooled_channels": pooled_channels}
    policy_kwargs = {"features_extractor_kwargs": extractor_kwargs, "optimizer_kwargs": {"eps": 1e-3}} | options
    # The threaded executor's weights lag by one update, so here they choose no action and reach no target.
    settings = {"exploration_final_eps": 1, "double_q": False, "target_update_interval": 1000}
    return make_model("image", env=PONG, policy_kwargs=policy_kwargs, learning_rate=1e-3, device=device, **settings)


def test_output_and_gradients_match_convolution():
    pooling, maps = PositionPooling(3, 2 * 4, 5), th.randn(6, 3, 2, 4, requires_grad=True)
    th.nn.init.normal_(pooling.bias)
    biases = pooling.bias.view(2, 4, 5).permute(2, 0, 1)
    maxima = (F.conv2d(maps, pooling.weight[..., None, None]) + biases).amax((2, 3))
    outputs = pooling(maps.flatten(1)), maxima - maxima.mean(1, keepdim=True)
    th.testing.assert_close(*outputs)
    inputs = [maps, *pooling.parameters()]
    th.testing.assert_close(*(th.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.parametrize("pooled_channels", [0, 8])
def test_only_pooled_network_ignores_translation_by_its_stride(pooled_channels):
    images = np.zeros((2, 4, 84, 84), np.uint8)
    images[0, :, 36:39, 36:39] = images[1, :, 44:47, 44:47] = 255
    first, second = make_pooled_model(pooled_channels).predict_values(images).q
    assert np.allclose(first, second, atol=1e-6) == bool(pooled_channels)


@pytest.mark.parametrize("executor_class", [GraphExecutor, ThreadedExecutor])
def test_executor_matches_eager_executor(executor_class, two_threads, monkeypatch):
    parameters = []
    for selected_class in (executor_class, EagerExecutor):
        monkeypatch.setattr(engine, "select_executor", lambda *_, selected=selected_class: (selected, None))
        parameters.append(flatten_parameters(make_pooled_model().learn(40)))
    th.testing.assert_close(*parameters, atol=1e-4, rtol=0)


def test_training_on_device_matches_cpu(device):
    parameters = [flatten_parameters(make_pooled_model(device=name).learn(40)) for name in (device, "cpu")]
    th.testing.assert_close(*parameters, atol=2e-4, rtol=0)


def test_loaded_and_exported_models_keep_values():
    import onnxruntime

    model = make_pooled_model(separate_streams=True, layer_norm=True, optimizer_class="muon").learn(60)
    # A batch takes the sparse convolutions, and a single image the dense ones.
    observations = model.replay_buffer.sample(4).observations.numpy()
    expected = np.array([model.predict_values(observation).q for observation in observations])
    model.save("model")
    export_onnx(model, "agent.onnx")
    loaded = DuelingDoubleDQN.load("model", device="cpu")
    np.testing.assert_allclose(loaded.predict_values(observations).q, expected, atol=1e-5)
    actions = [loaded.predict(observation, deterministic=True)[0] for observation in [*observations] * 2]
    assert actions == [*expected.argmax(1)] * 2
    q_values, _ = onnxruntime.InferenceSession("agent.onnx").run(None, {"obs": np.moveaxis(observations, 1, -1)})
    np.testing.assert_allclose(q_values, expected, atol=1e-4)


@pytest.mark.parametrize("pooled_channels", [-1, 1, True, 2.5, 10**6])
def test_invalid_channel_count_raises(pooled_channels):
    with pytest.raises(ValueError, match=f"pooled_channels must be 0, or an integer .* got {pooled_channels!r}"):
        make_pooled_model(pooled_channels)
