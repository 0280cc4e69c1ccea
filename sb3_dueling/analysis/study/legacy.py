"""Resumes studies of format 1, which sb3-dueling 0.1.0 started."""

import re
from dataclasses import replace

import gymnasium as gym
import yaml

from sb3_dueling.analysis.study.plan import Job
from sb3_dueling.analysis.study.variants import BUILTIN_VARIANTS, apply_overrides
from sb3_dueling.zoo.recipes import ALGORITHM_NAME, Recipe

# A job records only the merged recipe, so these are needed to verify it, and to add comparable runs to its study.
_RECIPES = """
atari: &atari
  env_wrapper:
    - sb3_dueling.AtariPreprocessing
  frame_stack: 4
  policy: CnnPolicy
  policy_kwargs: "dict(optimizer_kwargs=dict(eps=1.5e-4))"
  n_envs: 8
  n_timesteps: !!float 1e7
  buffer_size: 1000000
  learning_starts: 3000
  learning_rate: !!float 2.5e-4
  batch_size: 64
  train_freq: [8, transition]
  target_update_interval: 1000
  n_steps: 3
  prioritized_replay: true
  exploration_steps: 50000
  exploration_repeat: 100
  exploration_final_eps: 0.01
  evaluation_eps: 0.001
PongNoFrameskip-v4: &pong
  <<: *atari
  policy_kwargs: "dict(blank_rows=12, optimizer_kwargs=dict(eps=1.5e-4))"
  n_timesteps: !!float 2.5e5
  buffer_size: 50000
  gamma: 0.995
  learning_rate: lin_5e-4
  advantage_penalty: 1.0
  final_advantage_penalty: 0.0
  target_update_interval: 500
  n_steps: 5
  exploration_steps: 30000
  exploration_repeat: 1
  exploration_final_eps: 0.03
ALE/Pong-v5:
  <<: *pong
  n_envs: 16
  n_timesteps: !!float 1e6
  buffer_size: 300000
  gamma: 0.99
  learning_rate: lin_1e-3
  train_freq: [16, transition]
  target_update_interval: 1000
  exploration_final_eps: 0.01
default: &default
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  n_timesteps: !!float 1e6
  buffer_size: 100000
  learning_starts: 1000
  learning_rate: lin_1e-3
  batch_size: 128
  train_freq: [4, transition]
  target_update_interval: 250
  n_steps: 3
  exploration_steps: 10000
  exploration_final_eps: 0.02
  evaluation_eps: 0.0
CartPole-v1: &classic
  <<: *default
  policy_kwargs: "dict(net_arch=[128, 128], standardise=True)"
  n_envs: 4
  n_timesteps: !!float 5e4
  learning_rate: lin_2e-3
  n_steps: 5
Acrobot-v1: &swing
  <<: *classic
  n_timesteps: !!float 1e5
  buffer_size: 50000
  train_freq: [2, transition]
  n_steps: 3
  exploration_repeat: 100
  exploration_steps: 25000
  prioritized_replay: true
MountainCar-v0:
  <<: *swing
  n_timesteps: !!float 1.2e5
  buffer_size: 100000
  train_freq: [4, transition]
  learning_starts: 40000
  exploration_steps: 80000
LunarLander-v3:
  <<: *classic
  n_timesteps: !!float 1e5
  buffer_size: 50000
  train_freq: [2, transition]
  gamma: 0.995
  target_update_interval: 500
  exploration_final_eps: 0.1
"""
_SB3_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"


def get_legacy_recipes() -> dict[str, Recipe]:
    return yaml.safe_load(_RECIPES)


def upgrade_job(saved: Job, planned: Job) -> Job:
    """A job that 0.1.0 wrote, with the config of ``planned`` if that is only another spelling of its own."""
    configs = [saved.config]
    if saved.algo == ALGORITHM_NAME and saved.variant in BUILTIN_VARIANTS:
        # A built-in name in a study file got only the switches that the file gave it.
        has_plain_head = re.search(r"dueling\W+False", str(saved.config.get("policy_kwargs")))
        switches = {"double_q": saved.config.get("double_q", True), "policy_kwargs": {"dueling": not has_plain_head}}
        configs.append(apply_overrides(saved.config, switches))
    # The two Atari wrappers give the same bytes where the game skips no frames itself.
    if saved.config.get("env_wrapper") == [_SB3_ATARI_WRAPPER] and gym.spec(saved.env_id).kwargs.get("frameskip") == 1:
        configs.append(saved.config | {"env_wrapper": ["sb3_dueling.AtariPreprocessing"]})
    config = planned.config if planned.config in configs else saved.config
    return replace(saved, config=config, env_definition=planned.env_definition)
