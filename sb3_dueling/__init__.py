"""Dueling Double DQN for Stable-Baselines3 and the RL Zoo."""

from sb3_dueling.checkpoints import RollingCheckpoint
from sb3_dueling.dueling_ddqn import DuelingDoubleDQN, Values
from sb3_dueling.envs.atari import AtariPreprocessing, make_atari
from sb3_dueling.policies import CnnPolicy, ImpalaPolicy, MlpPolicy, MultiInputPolicy
from sb3_dueling.zoo.registration import register

__all__ = [
    "AtariPreprocessing",
    "CnnPolicy",
    "DuelingDoubleDQN",
    "ImpalaPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "RollingCheckpoint",
    "Values",
    "make_atari",
    "register",
]
