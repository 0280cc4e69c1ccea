"""The dueling Q-network (Wang et al. 2016)."""

import math
import zlib
from dataclasses import asdict
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dueling.kernels.convolutions import Convolutions, scale_gradient
from sb3_dueling.kernels.scope import FORWARD_SCOPE
from sb3_dueling.networks.extractors import LARGE_CNN_TYPES
from sb3_dueling.networks.histogram import ValueHistogram
from sb3_dueling.networks.hooks import count_hooks
from sb3_dueling.networks.normalizers import Normalizer, ValueScaler
from sb3_dueling.networks.options import NetworkOptions
from sb3_dueling.networks.preprocessing import (
    LeafEncoder,
    attach_normalizers,
    encode_observation,
    get_input_normalizers,
    normalize_inputs,
)
from sb3_dueling.networks.state_dicts import convert_state_dict
from sb3_dueling.trees import get_leaves

# Two streams send their gradients into one trunk, so the paper scales the sum.
_TRUNK_GRADIENT_SCALE = math.sqrt(0.5)


def aggregate_actions(values: th.Tensor, aggregation: str) -> th.Tensor:
    """Each row's mean or maximum. Of the advantages it is the baseline, so of the Q-values it is V."""
    return values.mean(1, keepdim=True) if aggregation == "mean" else values.amax(1, keepdim=True)


class DuelingQNetwork(QNetwork):
    """
    ``Q = V + A - aggregate(A)``. ``q_net`` computes A, with one output per action, and ``value_net`` computes V.

    With ``histogram_bins``, each of these outputs is a vector of logits, and Q is the mean of their histogram.
    The named parameters are ``QNetwork``'s, and ``options`` are the fields of :class:`NetworkOptions`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor, features_dim, net_arch, activation_fn, normalize_images
        )
        self.options = NetworkOptions(**options)
        self.encoders = nn.ModuleList(LeafEncoder(leaf, normalize_images) for leaf in get_leaves(observation_space))
        attach_normalizers(features_extractor, observation_space, normalize_images, self.options)

        # A CNN's dense layer is the streams' hidden layer: each takes one half of it.
        self.splits_features = self.options.separate_streams and type(features_extractor) in LARGE_CNN_TYPES
        if self.splits_features and isinstance(features_extractor.cnn, Convolutions):
            features_extractor.cnn.gradient_scale = _TRUNK_GRADIENT_SCALE
        bin_count = self.options.histogram_bins or 1
        self.q_net = self._create_stream(int(action_space.n) * bin_count)
        if self.options.separate_streams:
            self.value_net = self._create_stream(bin_count)
        elif self.options.dueling:
            self.value_net = nn.Sequential(nn.Linear([features_dim, *self.net_arch][-1], bin_count))
        self.histogram = ValueHistogram(bin_count, self.options.histogram_limit) if bin_count > 1 else None
        if self.histogram is not None:
            # All actions start with the same histogram.
            for parameter in self.q_net[-1].parameters():
                nn.init.zeros_(parameter)
        self.value_scaler = ValueScaler() if self.options.scale_values else None
        #: The number of state dicts loaded so far
        self.load_count, self._borrows_normalizers = 0, False
        self.record_initial_weights()

    def _create_stream(self, output_count: int) -> nn.Sequential:
        input_count = self.features_dim // 2 if self.splits_features else self.features_dim
        norms: list[type[nn.Module]] = [nn.LayerNorm] if self.options.layer_norm else []
        layers = create_mlp(input_count, output_count, self.net_arch, self.activation_fn, post_linear_modules=norms)
        return nn.Sequential(*layers)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        q_values = self.compute_head_outputs(obs)
        if self.histogram is not None:
            q_values = self.histogram(q_values)
        return q_values if self.value_scaler is None else self.value_scaler(q_values)

    def compute_head_outputs(self, obs: PyTorchObs) -> th.Tensor:
        """Q in units of the value scale, or with a histogram its logits, of shape ``(row, action, bin)``."""
        features = self.extract_features(obs, self.features_extractor)
        if not self.options.dueling:
            return self._split_bins(self.q_net(features))
        value, advantage = map(self._split_bins, self._compute_streams(features))
        return advantage + (value - aggregate_actions(advantage, self.options.aggregation))

    def _split_bins(self, outputs: th.Tensor) -> th.Tensor:
        return outputs if self.histogram is None else outputs.unflatten(1, (-1, self.options.histogram_bins))

    def _compute_streams(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if self.splits_features:
            half = self.features_dim // 2
            return self.value_net(features[:, :half]), self.q_net(features[:, half:])
        if self.options.separate_streams:
            features = scale_gradient(features, _TRUNK_GRADIENT_SCALE)
            return self.value_net(features), self.q_net(features)
        # V branches off A's last hidden layer.
        activations = [features]
        for layer in self.q_net:
            activations.append(layer(activations[-1]))
        advantage = self.q_net(features) if count_hooks([self.q_net]) else activations[-1]
        pairs = reversed(list(zip(self.q_net, activations, strict=False)))
        hidden = next(inputs for layer, inputs in pairs if type(layer) is nn.Linear or list(layer.parameters()))
        return self.value_net(hidden), advantage

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        inputs = encode_observation(obs, self.observation_space, self.encoders, features_extractor)
        if th.compiler.is_compiling() or (scope := FORWARD_SCOPE.get()) is None or not scope.uses_bf16:
            return features_extractor(inputs)
        with th.autocast(self.device.type, th.bfloat16, cache_enabled=False):
            return features_extractor(inputs).float()

    def preprocess(self, obs: PyTorchObs) -> None:
        """Put the centered images into the current scope's cache, for a later forward pass."""
        if get_input_normalizers(extractor := self.features_extractor):
            normalize_inputs(extractor, (encode_observation(obs, self.observation_space, self.encoders, extractor),))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return super()._predict(observation, deterministic) + int(self.action_space.start)

    def borrow_input_normalizers(self, owner: nn.Module) -> None:
        """Use those of the online network, and leave them unchanged when a state dict is loaded into this one."""
        if normalizers := get_input_normalizers(getattr(owner, "features_extractor", None)):
            self.features_extractor.input_normalizers, self._borrows_normalizers = normalizers, True

    def get_normalizers(self) -> list[Normalizer]:
        return [module for module in self.modules() if isinstance(module, Normalizer)]

    def compute_weights_checksum(self) -> int:
        """Of a sample of each parameter. It is never 0, and fp32 holds it exactly."""
        samples = [weight.detach().flatten()[:: weight.numel() // 61 + 1].float() for weight in self.parameters()]
        return zlib.crc32(th.cat(samples).cpu().numpy().tobytes()) % 2**23 + 1

    def record_initial_weights(self) -> None:
        """Mark the weights as untrained, which lets ``learn`` fit the normalizers. Call it after reinitializing."""
        checksum = self.compute_weights_checksum()
        for normalizer in self.get_normalizers():
            normalizer.weights_checksum.fill_(checksum)

    def set_training_mode(self, mode: bool) -> None:
        if mode != self.training:
            self.train(mode)

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        convert_state_dict(self, self.options, state_dict, prefix)
        self.load_count += 1
        if self._borrows_normalizers:
            normalizers = get_input_normalizers(self.features_extractor)
            state_dict.update(normalizers.state_dict(prefix=f"{prefix}features_extractor.input_normalizers."))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | asdict(self.options)


def unwrap_network(network: nn.Module) -> nn.Module:
    """The module inside the wrapper that ``torch.compile`` returns."""
    return dict(network.named_children()).get("_orig_mod", network)


def get_device(network: nn.Module) -> th.device:
    return next(network.parameters()).device


def get_output_layers(network: nn.Module) -> list[nn.Module]:
    """The last layer of each stream of a Q-network."""
    streams = [stream for name in ("q_net", "value_net") if (stream := getattr(network, name, None)) is not None]
    return [stream[-1] if isinstance(stream, nn.Sequential) else stream for stream in streams]


def get_value_scale(network: nn.Module) -> th.Tensor | None:
    """The size, in the env's units, of one unit of the network's head. None if they are the same."""
    scaler = getattr(network, "value_scaler", None)
    return None if scaler is None else scaler.scale


def split_values(network: nn.Module, q_values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """V, with one column, and A, such that ``Q = V + A``. Without a dueling head, V is the best action's value."""
    network = unwrap_network(network)
    if isinstance(network, DuelingQNetwork) and network.options.dueling and network.options.aggregation == "mean":
        # A subclass may mask actions with -inf.
        value = th.where(q_values == -math.inf, math.nan, q_values).nanmean(1, keepdim=True)
    else:
        value = aggregate_actions(q_values, "max")
    return value, q_values - value
