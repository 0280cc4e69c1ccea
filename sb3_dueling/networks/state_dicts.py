"""Converts the state dict of a format 1 network, or of SB3's ``QNetwork``, into one with the same Q-values."""

import torch as th
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dueling.networks.normalizers import CENTERED_SCALE, MAX_DEVIATIONS, Normalizer
from sb3_dueling.networks.options import NetworkOptions


def _convert_format1_normalizers(state: dict[str, th.Tensor], he_init: bool) -> None:
    keys = [key for key in state if key.startswith("preprocessors.")]
    # Format 1 has no checksum of the initial weights, but He's initialization leaves the biases at zero.
    has_trained_biases = keys and he_init and any(state[key].any() for key in state if key.endswith("cnn.0.bias"))
    for key in keys:
        _, index, name = key.split(".")
        prefix = f"features_extractor.input_normalizers.{index}."
        state[prefix + name] = state.pop(key).float()
        if name == "background":
            state[prefix + "scale"] = th.tensor(CENTERED_SCALE)
        elif name == "frozen" and not state[prefix + "background"].any() and has_trained_biases:
            state[prefix + name] = th.ones(())
        elif name == "mean":
            state.update({prefix + "limit": th.tensor(MAX_DEVIATIONS), prefix + "frozen": th.zeros(())})


def _add_value_layer(network: QNetwork, options: NetworkOptions, state: dict[str, th.Tensor]) -> None:
    for name in ("weight", "bias"):
        key, value_key = f"q_net.{len(network.q_net) - 1}.{name}", f"value_net.0.{name}"
        if value_key in state or key not in state:
            continue
        if len(state[key]) == network.action_space.n + 1:
            # Format 1 had V as output 0.
            state[value_key], state[key] = state[key][:1], state[key][1:]
        elif options.aggregation == "mean":
            # With V as the mean of DQN's outputs, V + A - mean(A) equals those outputs.
            state[value_key] = state[key].mean(0, keepdim=True)


def convert_state_dict(
    network: QNetwork, options: NetworkOptions, state_dict: dict[str, th.Tensor], prefix: str
) -> None:
    """Edit the entries of ``state_dict`` under ``prefix`` in place."""
    state = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
    _convert_format1_normalizers(state, options.he_init)
    if options.dueling and not options.separate_streams:
        _add_value_layer(network, options, state)
    state_dict.update({prefix + key: value for key, value in state.items()})
    add_identity_normalizers(network, state_dict, prefix)


def add_identity_normalizers(owner: nn.Module, state_dict: dict[str, th.Tensor], prefix: str, *_: object) -> None:
    """Complete weights without a normalizer's state were trained without it. A partial load leaves it unchanged."""
    names = [name for name, _ in owner.named_parameters()]
    if names and all(prefix + name in state_dict for name in names):
        for module_name, module in owner.named_modules():
            if isinstance(module, Normalizer):
                for name, value in (module.identity_state | {"frozen": th.ones(())}).items():
                    state_dict.setdefault(f"{prefix}{module_name}.{name}", value)
