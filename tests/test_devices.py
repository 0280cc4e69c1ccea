import numpy as np
import pytest
import torch as th
from helpers import OBSERVATION_KINDS, MaskedEnv, flatten_parameters, make_model

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.analysis import explain, export_onnx, saliency

FEATURES = {
    "defaults": {"cuda_fast_path": False},
    "priorities, n-step and penalty": {
        "prioritized_replay": True,
        "n_steps": 3,
        "advantage_penalty": 1,
        "final_advantage_penalty": 0,
        "loss": "mse",
        "max_grad_norm": 0.5,
        "policy_kwargs": {"aggregation": "max", "layer_norm": True},
    },
    "separate streams": {"policy_kwargs": {"separate_streams": True, "he_init": False}},
    "histogram": {"policy_kwargs": {"histogram_bins": 7}},
    "plain DQN": {
        "double_q": False,
        "policy_kwargs": {"dueling": False, "centre_images": False, "standardise": False, "scale_values": False},
    },
}


def train_model(kind, device, policy_kwargs=None, **settings):
    # With Adam's default epsilon, a gradient that is only rounding noise takes a full step.
    policy_kwargs = {"optimizer_kwargs": {"eps": 1e-3}} | (policy_kwargs or {})
    if kind != "vector" and policy_kwargs.get("centre_images", True):
        policy_kwargs["blank_rows"] = 2
    defaults = {"learning_rate": lambda remaining: 1e-3 * remaining, "exploration_final_eps": 1, "overlap": False}
    # The lazy device compiles each update, and CUDA captures its graph only at the fifth.
    return make_model(kind, device=device, policy_kwargs=policy_kwargs, **defaults | settings).learn(52)


def assert_models_agree(model, reference):
    observations = reference._last_obs
    th.testing.assert_close(flatten_parameters(model), flatten_parameters(reference), atol=1e-4, rtol=0)
    np.testing.assert_allclose(
        model.predict_values(observations).q, reference.predict_values(observations).q, atol=2e-3
    )
    expected_actions = reference.predict(observations, deterministic=True)[0]
    for _ in range(5):
        assert model.predict(observations, deterministic=True)[0] == expected_actions


@pytest.mark.parametrize("settings", FEATURES.values(), ids=FEATURES)
@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_training_matches_cpu(kind, settings, device):
    model, reference = train_model(kind, device, **settings), train_model(kind, "cpu", **settings)
    assert (model.q_net.device.type, model._n_updates) == (device, 8)
    assert_models_agree(model, reference)
    assert model.logger.name_to_value["train/td_error"] == pytest.approx(
        reference.logger.name_to_value["train/td_error"], rel=0.01
    )


def test_masked_training_matches_cpu(device):
    assert_models_agree(*(train_model("vector", name, env=MaskedEnv()) for name in (device, "cpu")))


@pytest.mark.parametrize("kind", ["vector", "image"])
def test_training_with_muon_matches_cpu(kind, device):
    assert_models_agree(*(train_model(kind, name, {"optimizer_class": "muon"}) for name in (device, "cpu")))


def test_shifted_training_matches_cpu(device):
    assert_models_agree(*(train_model("image", name, max_image_shift=3) for name in (device, "cpu")))


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_checkpoint_moves_between_devices_and_resumes(kind, device):
    train_model(kind, device, prioritized_replay=True, learning_rate=1e-3).save_checkpoint("run")
    model, reference = (
        DuelingDoubleDQN.load("run", OBSERVATION_KINDS[kind][1](), device=name).learn(24) for name in (device, "cpu")
    )
    assert (model.q_net.device.type, model._n_updates, model.replay_buffer.size()) == (device, 14, 76)
    assert_models_agree(model, reference)


def test_saliency_matches_cpu(device):
    model, reference = train_model("image", device), train_model("image", "cpu")
    np.testing.assert_allclose(saliency(model, model._last_obs), saliency(reference, model._last_obs), atol=1e-4)


def test_export_matches_model_on_device(device):
    import onnxruntime

    model = train_model("vector", device)
    export_onnx(model, "agent.onnx")
    q_values, _ = onnxruntime.InferenceSession("agent.onnx").run(None, {"obs": model._last_obs})
    np.testing.assert_allclose(q_values, model.predict_values(model._last_obs).q, atol=1e-5)
    assert model.q_net.device.type == device


def test_explain_opens_model_trained_on_device(device, tmp_path):
    train_model("vector", device).save("model")
    explain("model.zip", "explained", env_id="CartPole-v1", n_episodes=1, video_steps=2)
    assert "CartPole-v1" in (tmp_path / "explained/report.html").read_text()


def test_metrics_are_read_only_at_intervals(device, monkeypatch):
    read_count, to_list = 0, th.Tensor.tolist

    def count_reads(tensor):
        nonlocal read_count
        read_count += not tensor.is_cpu
        return to_list(tensor)

    monkeypatch.setattr(th.Tensor, "tolist", count_reads)
    assert (train_model("vector", device)._n_updates, read_count) == (8, 1)


def test_diverged_gradient_raises_and_leaves_weights_finite(device):
    model = train_model("vector", device, loss="mse", learning_rate=1e-3)
    model.replay_buffer.rewards[:] = 3e38
    with pytest.raises(ValueError, match="gradient is not finite"):
        model.learn(16)
    assert flatten_parameters(model).isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "expected"), [("vector", "cpu"), ("image", "cuda")])
def test_automatic_device_keeps_small_mlp_on_cpu(kind, expected):
    model = make_model(kind, device="auto").learn(40)
    model.save("model")
    assert model.q_net.device.type == DuelingDoubleDQN.load("model").q_net.device.type == expected
