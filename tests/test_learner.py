import math

import numpy as np
import pytest
import torch as th
from helpers import OBSERVATION_KINDS, PONG, flatten_parameters, flatten_weights, make_model
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dueling import DuelingDoubleDQN, MlpPolicy
from sb3_dueling.learner import Learner, UpdateSettings
from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.replay.adapters import adapt_buffer
from sb3_dueling.replay.batch import Batch
from sb3_dueling.trees import map_leaves

EXTENSIONS_DISABLED = {"dueling": False, "centre_images": False, "standardise": False, "scale_values": False}


def create_learner(model, uses_bf16=False):
    settings, totals = UpdateSettings(True, "huber", 10, uses_bf16), th.zeros(2, device=model.q_net.device)
    parameters = list(model.q_net.parameters())
    return Learner(model.q_net, model.q_net_target, model.policy.optimizer, parameters, settings, totals, False)


def sample_batch(model, batch_size):
    return adapt_buffer(model.replay_buffer).sample(batch_size, None, model.gamma, model.n_steps, 0.5)


@pytest.mark.parametrize("max_grad_norm", [10, 0.01])
@pytest.mark.parametrize("kind", ["vector", "image"])
def test_update_matches_sb3_dqn_when_extensions_disabled(kind, max_grad_norm):
    settings = {"learning_starts": 100, "n_steps": 2, "max_grad_norm": max_grad_norm, "learning_rate": 1e-3}
    # With Adam's default epsilon, a gradient that is only rounding noise takes a full step.
    adam = {"optimizer_kwargs": {"eps": 1e-5}}
    reference = make_model(kind, algorithm=DQN, policy_kwargs=adam, **settings).learn(60)
    model = make_model(kind, double_q=False, policy_kwargs=EXTENSIONS_DISABLED | adam, **settings).learn(4)
    model.policy.load_state_dict(reference.policy.state_dict())
    model.replay_buffer, initial_weights = reference.replay_buffer, flatten_weights(reference)
    for algorithm in (reference, model):
        np.random.seed(0)
        algorithm.train(8 if kind == "vector" else 3, 16)
    assert (flatten_weights(reference) - initial_weights).abs().max() > 1e-3
    th.testing.assert_close(flatten_weights(model), flatten_weights(reference), atol=5e-6, rtol=0)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(reference.logger.name_to_value["train/loss"], 1e-4)


@pytest.mark.parametrize(
    ("settings", "expected_loss"),
    [
        ({}, 1.0),
        ({"double_q": False}, 16.0),
        ({"advantage_penalty": 2}, 1.5),
        # A quarter of the way through training, these weights are 6 and 1.
        ({"advantage_penalty": 8, "final_advantage_penalty": 0}, 2.5),
        ({"final_advantage_penalty": 4}, 1.25),
    ],
)
def test_train_uses_double_target_and_penalty(settings, expected_loss):
    model = make_model(loss="mse", gamma=0.5, policy_kwargs={"net_arch": [], "dueling": False}, **settings)
    model.learn(16, ConvertCallback(lambda *_: model.num_timesteps < 4))
    for network, q_values in ((model.q_net, [2.0, 3.0]), (model.q_net_target, [10.0, 4.0])):
        network.q_net[0].weight.data.zero_()
        network.q_net[0].bias.data = th.tensor(q_values)
    model.replay_buffer.actions[:] = 0
    model.train(1, 4)
    # Q is 2; the target is 1 + 0.5 * 4, or 1 + 0.5 * 10; the Q-values have a variance of 0.25.
    assert model.logger.name_to_value["train/loss"] == expected_loss


@pytest.mark.parametrize("options", [{"layer_norm": True}, {"histogram_bins": 5}], ids=str)
@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_update_makes_no_host_read(kind, options):
    """A tensor on the ``meta`` device has no data, so any read of it raises."""
    model = make_model(kind, prioritized_replay=True, n_steps=3, policy_kwargs=options).learn(28)
    masks = th.ones(8, int(model.action_space.n), dtype=th.bool)
    batch = sample_batch(model, 8)._replace(action_masks=masks, next_action_masks=masks, indices=None)
    batch = batch._replace(image_shift=th.tensor([1, -1]))
    batch = Batch(*(map_leaves(lambda tensor: tensor.to("meta"), field) for field in batch[:-1]))
    model.policy.to("meta")
    optimizer = model.policy.optimizer = th.optim.Adam(model.q_net.parameters(), fused=True)
    for parameter in model.q_net.parameters():
        optimizer.state[parameter] = {name: th.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter]["step"] = th.empty((), device="meta")

    learner = create_learner(model)
    result = learner.compute_gradients(batch, learner.compute_targets(batch), th.ones((), device="meta"))
    learner.apply_gradients(result)
    assert all(parameter.grad.is_meta for parameter in model.q_net.parameters())
    with pytest.raises(RuntimeError, match="meta tensors"):
        result.loss.item()


def test_bf16_gradient_is_within_a_tenth_of_fp32_gradient():
    model = make_model("image", env=PONG, learning_starts=200).learn(208)
    batch, gradients = sample_batch(model, 16), []
    for learner in (create_learner(model), create_learner(model, uses_bf16=True)):
        result = learner.compute_gradients(batch, learner.compute_targets(batch), None)
        gradients.append(th.cat([gradient.flatten() for gradient in result.gradients]))
    exact, approximate = gradients
    assert approximate.dtype == th.float32
    assert 0 < (approximate - exact).norm() / exact.norm() < 0.1


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


def test_only_gradient_pass_runs_in_training_mode():
    model = make_model(policy_kwargs={"features_extractor_class": BatchNormExtractor}).learn(60)
    assert model.q_net.features_extractor.layers[1].num_batches_tracked == model._n_updates == 10
    batch, learner, expected = sample_batch(model, 16), create_learner(model), flatten_weights(model)
    assert th.equal(learner.compute_targets(batch), learner.compute_targets(batch))
    assert th.equal(flatten_weights(model), expected)


def test_diverged_gradient_raises_before_weights_change():
    model = make_model(loss="mse", prioritized_replay=True).learn(60)
    model.replay_buffer.rewards[:] = 3e38
    expected = flatten_weights(model)
    with pytest.raises(ValueError, match="gradient is not finite"):
        model.train(2, 8)
    assert th.equal(flatten_weights(model), expected)


class InfinityMaskNetwork(DuelingQNetwork):
    def forward(self, obs):
        return super().forward(obs) + th.tensor([0, 0, -math.inf])


class InfinityMaskPolicy(MlpPolicy):
    def make_q_net(self):
        return InfinityMaskNetwork(**self._update_features_extractor(self.net_args))


@pytest.mark.parametrize("loss", ["huber", "mse"])
def test_network_that_masks_with_negative_infinity_trains(loss):
    settings = {"loss": loss, "advantage_penalty": 0.1, "prioritized_replay": True, "buffer_size": 400}
    model = DuelingDoubleDQN(InfinityMaskPolicy, "MountainCar-v0", device="cpu", **settings)
    initial_parameters = flatten_parameters(model)
    assert 0 < (flatten_parameters(model.learn(160)) - initial_parameters).abs().max() < 1
    assert np.isfinite(list(model.logger.name_to_value.values())).all()
    assert np.isfinite(model.predict_values(np.zeros(2)).value)
