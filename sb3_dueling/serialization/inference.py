"""The parameters of a model that was saved for inference only."""

from typing import Any

type Parameters = dict[str, dict[str, Any]]
_ONLINE_PREFIX, _TARGET_PREFIX = "q_net.", "q_net_target."


def remove_training_state(parameters: Parameters) -> Parameters:
    weights = {key: value for key, value in parameters["policy"].items() if not key.startswith(_TARGET_PREFIX)}
    return parameters | {"policy": weights, "policy.optimizer": parameters["policy.optimizer"] | {"state": {}}}


def restore_target_network(parameters: Parameters) -> Parameters:
    """Use the online network's weights for a target network that is absent altogether."""
    weights = parameters.get("policy")
    if weights is None or any(key.startswith(_TARGET_PREFIX) for key in weights):
        return parameters
    online_keys = [key for key in weights if key.startswith(_ONLINE_PREFIX)]
    copies = {_TARGET_PREFIX + key.removeprefix(_ONLINE_PREFIX): weights[key] for key in online_keys}
    return parameters | {"policy": weights | copies}
