"""Fits a network's normalizers to the data of training."""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.networks.normalizers import ImageCenterer, Standardizer, ValueScaler
from sb3_dueling.networks.preprocessing import get_input_normalizers
from sb3_dueling.networks.q_network import get_output_layers, unwrap_network
from sb3_dueling.trees import get_leaves, map_leaves

# Fewer frames than the minimum may not show the background; more than the maximum add nothing.
_MIN_BACKGROUND_SAMPLES, _MAX_BACKGROUND_SAMPLES = 100, 256
# The statistics drift slowly, so a sample of this size, every so many steps, follows them.
_STATISTICS_SAMPLES, _STATISTICS_INTERVAL = 128, 64
# The value scale changes only when the rewards' root mean square has moved by this factor.
_RESCALE_RATIO = 1.5


def _get_scaled_layers(network: DuelingQNetwork) -> list[nn.Module]:
    """Those that Q is proportional to. A histogram has none, so it learns its values again after a change of scale."""
    return get_output_layers(network) if network.histogram is None else []


class Calibrator:
    """
    Serves one ``learn`` call. It leaves alone the function of weights that the user trained, loaded or froze.

    :param networks: The online and the target network
    :param normalizer: The env's ``VecNormalize``, if it has one
    """

    def __init__(self, networks: tuple[nn.Module, nn.Module], normalizer: VecNormalize | None) -> None:
        self._networks = [network for network in map(unwrap_network, networks) if isinstance(network, DuelingQNetwork)]
        self._normalizer = normalizer
        # The online network's `load_count` when its normalizers were last inspected
        self._load_count: int | None = None
        self._next_statistics_step = 0
        self._input_normalizers: dict[int, ImageCenterer | Standardizer] = {}
        self._value_scalers: list[ValueScaler] = []
        self._reward_count, self._reward_square_sum, self._value_scale = 0.0, 0.0, 0.0

    def observe_rewards(self, rewards: np.ndarray) -> None:
        for reward in rewards.tolist():
            if reward:
                self._reward_count += 1
                self._reward_square_sum += reward * reward

    def update(self, buffer: ReplayBuffer, lifetime_steps: int, flush: Callable[[], None]) -> None:
        """
        Call it before each round of updates.

        :param flush: Completes the update in progress
        """
        if self._networks and self._networks[0].load_count != self._load_count:
            self._inspect_normalizers(self._networks[0], buffer)
        is_due = lifetime_steps >= self._next_statistics_step
        if is_due:
            self._next_statistics_step = lifetime_steps + _STATISTICS_INTERVAL
        if self._value_scalers and self._reward_count:
            self._update_value_scale(is_due, flush)
        if self._input_normalizers and is_due and not self._has_frozen_parameters():
            self._update_input_normalizers(buffer)

    def _has_frozen_parameters(self) -> bool:
        return not all(parameter.requires_grad for parameter in self._networks[0].parameters())

    def finish(self) -> None:
        """Before the first reward the scale is still to be set, unless the user changes the weights first."""
        if self._value_scalers and not self._value_scale:
            self._value_scalers[0].weights_checksum.fill_(self._networks[0].compute_weights_checksum())

    def _inspect_normalizers(self, network: DuelingQNetwork, buffer: ReplayBuffer) -> None:
        self._load_count, self._value_scalers, self._value_scale = network.load_count, [], 0.0
        checksum, has_frozen_parameters = network.compute_weights_checksum(), self._has_frozen_parameters()
        for module in network.get_normalizers():
            if module.weights_checksum and (module.weights_checksum.item() != checksum or has_frozen_parameters):
                module.frozen.fill_(1)
            module.weights_checksum.zero_()
        modules = enumerate(get_input_normalizers(network.features_extractor))
        self._input_normalizers = {
            index: module for index, module in modules if not (isinstance(module, nn.Identity) or module.frozen)
        }
        scaler = network.value_scaler
        is_rescalable = all(type(layer) is nn.Linear for layer in _get_scaled_layers(network))
        has_normalized_rewards = self._normalizer is not None and self._normalizer.norm_reward
        if scaler is not None and is_rescalable and not (scaler.frozen or has_normalized_rewards):
            self._value_scalers = [network.value_scaler for network in self._networks if network.value_scaler]
            if saved_count := scaler.reward_count.item():
                self._value_scale = scaler.scale.item()
                self._reward_count += saved_count
                self._reward_square_sum += saved_count * scaler.reward_rms.item() ** 2
            elif (rewards := getattr(buffer, "rewards", None)) is not None:
                # The buffer may also hold demonstrations, or the rewards of earlier calls.
                self._reward_count = self._reward_square_sum = 0.0
                self.observe_rewards(rewards[: buffer.size()].reshape(-1))

    def _update_value_scale(self, saves_statistics: bool, flush: Callable[[], None]) -> None:
        rms = math.sqrt(self._reward_square_sum / self._reward_count)
        is_current = self._value_scale / _RESCALE_RATIO < rms < self._value_scale * _RESCALE_RATIO
        if not (is_current or self._has_frozen_parameters()):
            flush()
            for network, scaler in zip(self._networks, self._value_scalers, strict=True):
                # Preserve the Q-values (van Hasselt et al. 2016). Before the first reward they mean nothing.
                for layer in _get_scaled_layers(network) if self._value_scale else ():
                    for parameter in layer.parameters():
                        parameter.detach().mul_(scaler.scale / rms)
                scaler.scale.fill_(rms)
            self._value_scale = rms
        if self._value_scale and (saves_statistics or not is_current):
            self._value_scalers[0].reward_rms.fill_(rms)
            self._value_scalers[0].reward_count.fill_(self._reward_count)

    @th.no_grad()
    def _update_input_normalizers(self, buffer: ReplayBuffer) -> None:
        network, normalizers = self._networks[0], list(self._input_normalizers.items())
        has_images = any(isinstance(module, ImageCenterer) for _, module in normalizers)
        samples = buffer.sample(_MAX_BACKGROUND_SAMPLES if has_images else _STATISTICS_SAMPLES, env=self._normalizer)
        leaves = get_leaves(map_leaves(lambda _, leaf: leaf, network.observation_space, samples.observations))
        for index, module in normalizers:
            if isinstance(module, Standardizer):
                module.update(network.encoders[index](leaves[index].to(module.mean.device)))
            else:
                is_final = buffer.full or buffer.size() * buffer.n_envs >= _MIN_BACKGROUND_SAMPLES
                module.fit(leaves[index], freeze=is_final)
                if is_final:
                    del self._input_normalizers[index]
