"""The policies of ``DuelingDoubleDQN``."""

from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from stable_baselines3.dqn import policies as sb3_policies
from torch import nn

from sb3_dueling.envs.atari import is_raw_screen
from sb3_dueling.kernels.graphs import move_to_device
from sb3_dueling.muon import Muon, group_parameters
from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.networks.extractors import create_extractor
from sb3_dueling.networks.impala import ImpalaCNN
from sb3_dueling.networks.inference import GreedyActor
from sb3_dueling.networks.options import NetworkOptions
from sb3_dueling.optimizer import add_fused_option
from sb3_dueling.trees import get_leaves, map_leaves


def _convert_leaf(shape: tuple[int, ...], is_image: bool, leaf: Any) -> tuple[np.ndarray, bool] | None:
    """``leaf`` with a batch axis, and whether it had one. None if it needs SB3's conversions and checks."""
    if type(leaf) is not np.ndarray:
        return None
    if is_image and leaf.ndim in (3, 4) and leaf.shape[-3:] != shape:
        leaf = np.moveaxis(leaf, -1, -3)
    if leaf.shape == shape:
        return leaf[None], False
    return (leaf, True) if leaf.shape[1:] == shape else None


class DuelingDQNPolicy(sb3_policies.DQNPolicy):
    """
    An online and a target :class:`DuelingQNetwork`.

    The named parameters are ``DQNPolicy``'s, and ``options`` are the fields of :class:`NetworkOptions`.
    ``optimizer_class="muon"`` selects :class:`Muon`, which a zoo recipe could not import.
    """

    default_extractor_class: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    #: Whether ``predict`` on a GPU replays a CUDA graph
    uses_cuda_graphs = False
    action_space: spaces.Discrete
    q_net: DuelingQNetwork
    q_net_target: DuelingQNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] | Literal["muon"] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.options = NetworkOptions(**options)
        if isinstance(optimizer_class, str):
            if optimizer_class != "muon":
                raise ValueError(f"optimizer_class must be a class or 'muon', got {optimizer_class!r}.")
            optimizer_class = Muon
        extractor_class = features_extractor_class or self.default_extractor_class
        if net_arch is None and extractor_class is ImpalaCNN:
            net_arch = []  # as SB3 does for NatureCNN
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            activation_fn,
            extractor_class,
            features_extractor_kwargs,
            normalize_images,
            optimizer_class,
            add_fused_option(optimizer_class, optimizer_kwargs or {}),
        )
        if isinstance(self.optimizer, Muon):
            self.optimizer = type(self.optimizer)(group_parameters(self.q_net), lr_schedule(1), **self.optimizer_kwargs)
        if isinstance(self.q_net_target, DuelingQNetwork):
            self.q_net_target.borrow_input_normalizers(self.q_net)
        # SB3 scans an image space's bounds on every call.
        self._leaf_converters = map_leaves(
            lambda space: partial(_convert_leaf, space.shape, is_image_space(space)), observation_space
        )
        self._actor = GreedyActor()

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return create_extractor(
            self.features_extractor_class, self.observation_space, self.features_extractor_kwargs, self.options
        )

    def make_q_net(self) -> DuelingQNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return DuelingQNetwork(**net_args, **asdict(self.options)).to(self.device)

    def set_training_mode(self, mode: bool) -> None:
        if mode != self.training or mode != self.q_net.training:
            super().set_training_mode(mode)

    def predict(
        self, observation: Any, state: Any = None, episode_start: np.ndarray | None = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        batch, is_batch = self._convert_to_batch(observation)
        if batch is None or not self.has_builtin_prediction():
            actions, state = super().predict(observation, state, episode_start, deterministic)
            return actions.astype(self.action_space.dtype, copy=False), state
        return self._select_actions(batch, is_batch, None), state

    def predict_masked(self, observation: Any, action_masks: np.ndarray) -> np.ndarray:
        """The best legal actions. ``action_masks`` is a bool array with one row for each observation."""
        batch, is_batch = self._convert_to_batch(observation)
        if batch is None:
            batch, is_batch = self.obs_to_tensor(observation)
        return self._select_actions(batch, is_batch, action_masks)

    def has_builtin_prediction(self) -> bool:
        """A subclass or a patched instance may override ``_predict`` or ``obs_to_tensor``, which SB3's path calls."""
        return (
            type(self) in BUILTIN_POLICIES
            and type(q_net := self._modules["q_net"]) is DuelingQNetwork
            and vars(self).keys().isdisjoint(("predict", "_predict", "obs_to_tensor"))
            and "_predict" not in vars(q_net)
        )

    def _select_actions(self, batch: Any, is_batch: bool, action_masks: np.ndarray | None) -> np.ndarray:
        q_net: Any = self._modules["q_net"]  # `Module.__getattr__` would take as long as a layer.
        if self.training or q_net.training:
            self.set_training_mode(False)
        actions = self._actor.select_actions(q_net, batch, action_masks, self.uses_cuda_graphs)
        actions = actions.astype(self.action_space.dtype, copy=False)
        return actions if is_batch else actions.squeeze(0)

    def obs_to_tensor(self, observation: Any) -> tuple[PyTorchObs, bool]:
        batch, is_batch = self._convert_to_batch(observation)
        if batch is not None:
            return map_leaves(partial(move_to_device, device=self.device), batch), is_batch
        try:
            return super().obs_to_tensor(observation)
        except (ValueError, AssertionError) as error:
            if isinstance(observation, np.ndarray) and is_raw_screen(observation.shape):
                raise ValueError(
                    "The observation is a raw Atari screen, but the model was trained on preprocessed, stacked frames. "
                    "Use sb3_dueling.make_atari(env_id) or model.get_env()."
                ) from error
            raise

    def _convert_to_batch(self, observation: Any) -> tuple[Any, bool]:
        """A batch of arrays of the space's shape, and whether they came as a batch. None for anything else."""
        converters = self._leaf_converters
        if not isinstance(converters, dict):
            return converters(observation) or (None, False)
        if not isinstance(observation, dict):
            return None, False
        leaves = map_leaves(lambda convert, leaf: convert(leaf) or (None, None), converters, observation)
        batch_flags = {is_batch for _, is_batch in get_leaves(leaves)}
        if batch_flags not in ({True}, {False}):
            return None, False
        return {key: leaf for key, (leaf, _) in leaves.items()}, batch_flags.pop()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | asdict(self.options)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        # A format 1 file has no small_cnn, and flattened the grids of a Dict observation.
        policy = cls(**{"small_cnn": False} | saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))


MlpPolicy = DuelingDQNPolicy


class CnnPolicy(DuelingDQNPolicy):
    """For images, on ``NatureCNN``, or on ``SmallCNN`` for small images and for grids."""

    default_extractor_class = NatureCNN


class ImpalaPolicy(DuelingDQNPolicy):
    """For images, on ``ImpalaCNN``. ``features_extractor_kwargs=dict(width=2)`` doubles its channels."""

    default_extractor_class = ImpalaCNN


class MultiInputPolicy(DuelingDQNPolicy):
    """For Dict observations, on ``CombinedExtractor``."""

    default_extractor_class = CombinedExtractor


POLICY_REPLACEMENTS: dict[Any, type[DuelingDQNPolicy]] = {
    sb3_policies.MlpPolicy: MlpPolicy,
    sb3_policies.CnnPolicy: CnnPolicy,
    sb3_policies.MultiInputPolicy: MultiInputPolicy,
}
BUILTIN_POLICIES = frozenset({*POLICY_REPLACEMENTS.values(), ImpalaPolicy})
