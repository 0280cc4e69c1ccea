"""The dueling Q-network and its parts."""

from sb3_dueling.networks.q_network import DuelingQNetwork, split_values

__all__ = ["DuelingQNetwork", "split_values"]
