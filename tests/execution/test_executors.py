import threading
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from helpers import MaskedEnv, StepCallback, flatten_parameters, flatten_weights, make_model, make_stacked_sprite_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_dueling.execution import engine
from sb3_dueling.execution.eager import EagerExecutor
from sb3_dueling.execution.threaded import ThreadedExecutor
from sb3_dueling.kernels.recording import OperatorRecorder
from sb3_dueling.learner import Learner

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SETTINGS = {
    "learning_rate": lambda remaining: 1e-2 * remaining,
    "advantage_penalty": 1,
    "final_advantage_penalty": 0,
    "max_grad_norm": 0.5,
    "exploration_final_eps": 1,
    "n_steps": 2,
}
ADAM = {"optimizer_kwargs": {"eps": 1e-3}}


def force_executor(monkeypatch, executor_class):
    monkeypatch.setattr(engine, "select_executor", lambda *_: (executor_class, None))


def assert_matches_eager(train, monkeypatch, tolerance=2e-5):
    parameters = flatten_parameters(train())
    force_executor(monkeypatch, EagerExecutor)
    th.testing.assert_close(parameters, flatten_parameters(train()), atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "policy_kwargs",
    [
        ADAM,
        ADAM | {"layer_norm": True, "aggregation": "max", "activation_fn": th.nn.Tanh},
        ADAM | {"separate_streams": True, "net_arch": [300, 300]},
        {"optimizer_class": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}, "dueling": False},
        ADAM | {"histogram_bins": 11},
    ],
    ids=["default", "layer norm", "wide streams", "SGD", "histogram"],
)
def test_graph_executor_matches_eager_executor(policy_kwargs, device, monkeypatch):
    def train():
        settings = SETTINGS | {"device": device, "policy_kwargs": policy_kwargs, "prioritized_replay": True}
        return make_model(env=MaskedEnv(), **settings).learn(80)

    assert_matches_eager(train, monkeypatch)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["image", "dict"])
@pytest.mark.parametrize("max_image_shift", [0, 3])
def test_asynchronous_graph_executor_matches_eager_executor(kind, precision, max_image_shift, monkeypatch):
    settings = SETTINGS | {"device": "cuda", "policy_kwargs": ADAM, "precision": precision, "learning_rate": 1e-3}
    assert_matches_eager(lambda: make_model(kind, max_image_shift=max_image_shift, **settings).learn(80), monkeypatch)


@pytest.mark.cuda
def test_asynchronous_priorities_are_reproducible():
    models = [make_model("image", device="cuda", prioritized_replay=True).learn(120) for _ in range(2)]
    assert len(np.unique(models[0].replay_buffer.priorities.errors)) > 30
    assert th.equal(*map(flatten_weights, models))


def test_wide_graph_on_two_threads_matches_eager_executor(two_threads, monkeypatch):
    settings = SETTINGS | {"batch_size": 200, "policy_kwargs": ADAM | {"net_arch": [200, 200]}}
    assert_matches_eager(lambda: make_model(**settings).learn(56), monkeypatch)


def replace_storage(model):
    for parameter in model.q_net.parameters():
        parameter.data = parameter.data * 0.5


def replace_optimizer(model):
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters(), eps=1e-2, fused=True)


EDITS = {
    "batch size": lambda model: setattr(model, "batch_size", 5),
    "storage": replace_storage,
    "optimizer": replace_optimizer,
    "optimizer option": lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    "optimizer state": lambda model: model.policy.optimizer.state.clear(),
    "loaded state": lambda model: model.set_parameters(deepcopy(model.get_parameters())),
    "frozen layer": lambda model: model.q_net.q_net[0].requires_grad_(False),
    "activation": lambda model: model.q_net_target.q_net.__setitem__(1, th.nn.Tanh()),
    "module hook": lambda model: model.q_net.q_net.register_forward_hook(lambda _, __, output: output * 2),
    "parameter hook": lambda model: model.q_net.q_net[0].weight.register_hook(lambda gradient: -gradient),
    "loss": lambda model: vars(model).update(loss="mse", double_q=False, max_grad_norm=0.01, gamma=0.1),
    "penalty": lambda model: vars(model).update(advantage_penalty=0),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_graph_executor_follows_edit_after_capture(edit, device, monkeypatch):
    def train():
        callback = StepCallback(lambda model: model.num_timesteps != 53 or edit(model))
        return make_model(device=device, policy_kwargs=ADAM, **SETTINGS).learn(88, callback)

    assert_matches_eager(train, monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
def test_graph_executor_stops_calling_stages_after_capture(device, monkeypatch):
    calls, compute_targets = [], Learner.compute_targets
    monkeypatch.setattr(Learner, "compute_targets", lambda *args: calls.append(1) or compute_targets(*args))
    assert (make_model(device=device).learn(100)._n_updates, len(calls)) == (20, 5)


@pytest.mark.parametrize("max_image_shift", [0, 3])
def test_dense_image_update_replays_with_graph_semantics(max_image_shift, monkeypatch):
    """The operators that a GPU captures for ``NatureCNN``, replayed on the CPU."""
    monkeypatch.setattr("sb3_dueling.execution.selection.has_large_convolutions", lambda _: False)
    monkeypatch.setattr("sb3_dueling.networks.preprocessing._accepts_sparse_images", lambda *_: False)
    replays, replay = [], OperatorRecorder.replay
    monkeypatch.setattr(OperatorRecorder, "replay", lambda recorder: replays.append(1) or replay(recorder))
    settings = SETTINGS | {"policy_kwargs": ADAM, "learning_rate": 1e-3, "prioritized_replay": True}
    assert_matches_eager(lambda: make_model("dict", max_image_shift=max_image_shift, **settings).learn(52), monkeypatch)
    assert len(replays) == 2


@pytest.mark.parametrize("kind", ["image", "dict"])
@pytest.mark.parametrize("max_image_shift", [0, 3])
def test_threaded_executor_matches_eager_executor(kind, max_image_shift, two_threads, monkeypatch):
    """Only the double target's selection sees older weights, so without it the two agree over a whole run."""
    settings = SETTINGS | {"double_q": False, "learning_rate": 1e-3, "target_update_interval": 10**6}
    settings["max_image_shift"] = max_image_shift
    force_executor(monkeypatch, ThreadedExecutor)
    assert_matches_eager(lambda: make_model(kind, policy_kwargs=ADAM, **settings).learn(52), monkeypatch)


@pytest.mark.parametrize("overlap", [True, False])
def test_overlap_uses_second_thread_and_applies_every_update(overlap, two_threads, monkeypatch):
    thread_ids, compute_gradients = set(), Learner.compute_gradients
    monkeypatch.setattr(
        Learner, "compute_gradients", lambda *args: thread_ids.add(threading.get_ident()) or compute_gradients(*args)
    )
    model = make_model("image", overlap=overlap).learn(60)
    assert next(iter(model.policy.optimizer.state.values()))["step"] == model._n_updates == 10
    assert (thread_ids != {threading.get_ident()}, th.get_num_threads()) == (overlap, 2)


def test_edit_through_data_does_not_race_with_gradient(two_threads, monkeypatch):
    def shrink_weights(model):
        for parameter in model.q_net.parameters():
            parameter.data.mul_(0.9)

    def train():
        return flatten_weights(make_model("image").learn(60, StepCallback(shrink_weights)))

    expected, compute_gradients = train(), Learner.compute_gradients
    # The worker now starts only after the callback's edits.
    monkeypatch.setattr(
        Learner, "compute_gradients", lambda *args: threading.Event().wait(0.03) or compute_gradients(*args)
    )
    assert th.equal(train(), expected)


def test_asynchronous_env_steps_during_training():
    events = []

    class AsynchronousEnv(VecEnvWrapper):
        steps_asynchronously = True

        def reset(self):
            return self.venv.reset()

        def step_async(self, actions):
            events.append("send")
            self.venv.step_async(actions)

        def step_wait(self):
            events.append("receive")
            return self.venv.step_wait()

    model = make_model("image", env=AsynchronousEnv(make_stacked_sprite_env()), learning_starts=0, train_freq=1)
    model.train = lambda **_: events.append("train")
    model.learn(2)
    assert events == ["send", "receive", "send", "train", "receive", "train"]


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("vector", {"policy_kwargs": {"layer_norm": True}}, "device cpu, executor graph, precision fp32."),
        ("image", {"policy_kwargs": {"layer_norm": True}}, "device cpu, executor threaded, precision fp32."),
        (
            "image",
            {"overlap": False, "precision": "bf16"},
            "eager, precision bf16 (no faster executor: overlap is off)",
        ),
        (
            "vector",
            {"policy_kwargs": {"activation_fn": th.nn.RReLU}},
            "eager, precision fp32 (no faster executor: the network contains RReLU",
        ),
    ],
)
def test_verbose_line_names_device_executor_precision_and_reason(kind, settings, expected, two_threads, capsys):
    make_model(kind, verbose=1, **settings).learn(4)
    assert capsys.readouterr().out.count(expected) == 1
