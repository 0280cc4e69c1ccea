"""How far an agent's predicted values lie above the returns that it obtains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_dueling.action_selection import select_greedy_actions
from sb3_dueling.envs.action_masks import MaskSource, find_mask_source
from sb3_dueling.envs.inspection import is_atari
from sb3_dueling.envs.preparation import prepare_env
from sb3_dueling.exploration import EpsilonGreedy

# Thirty minutes of Atari, the usual limit
MAX_EPISODE_STEPS = 27_000


@dataclass
class ValueReport:
    """
    :param predicted: For each step, Q of the action taken
    :param obtained: For each step, the discounted return that followed, in the rewards that the agent trains on
    :param scores: The env's own score for each complete episode
    :param first_episode_length: The number of steps, at the start of the arrays, that are of the first episode
    """

    predicted: np.ndarray
    obtained: np.ndarray
    scores: np.ndarray
    first_episode_length: int = 0

    @property
    def overestimation(self) -> float:
        return float(np.mean(self.predicted - self.obtained))


class _Step(NamedTuple):
    predicted: float
    reward: float
    is_last: bool
    #: The agent's value of the next state if the episode was truncated here, and otherwise NaN
    bootstrap_value: float


def get_gamma(model: DQN) -> float:
    """The discount that the Q-values were last trained for."""
    return getattr(model, "current_gamma", model.gamma)


def get_step_limit(env_id: str | None, env_kwargs: Mapping[str, Any] | None = None) -> int:
    """A ``max_steps`` that lets every episode reach the env's own time limit."""
    time_limit = (env_kwargs or {}).get("max_episode_steps") or (env_id and gym.spec(env_id).max_episode_steps)
    return max(time_limit or 0, MAX_EPISODE_STEPS)


def _compute_returns(steps: list[_Step], gamma: float) -> np.ndarray:
    """
    The discounted return after each step. The final step must be the last of its episode.

    Counting the remaining return of a truncated episode as zero would inflate the overestimation, and using the
    agent's value for it would hide some. So it is the agent's value minus the mean overestimation, which is solved for.
    """
    returns, bootstrap_weights = np.empty(len(steps)), np.empty(len(steps))
    next_return = weight = 0.0
    for index, step in reversed(list(enumerate(steps))):
        if step.is_last:
            next_return, weight = (0.0, 0.0) if np.isnan(step.bootstrap_value) else (step.bootstrap_value, 1.0)
        returns[index] = next_return = step.reward + gamma * next_return
        bootstrap_weights[index] = weight = gamma * weight
    observed_weight = (1 - bootstrap_weights).sum()
    total_error = sum(step.predicted for step in steps) - returns.sum()
    return returns - bootstrap_weights * (total_error / observed_weight if observed_weight > 0 else np.nan)


def _compute_q_values(model: DQN, observations: VecEnvObs, action_masks: np.ndarray | None) -> np.ndarray:
    """An illegal action's Q-value is ``-inf``."""
    model.policy.set_training_mode(False)
    with th.no_grad():
        tensors, _ = model.policy.obs_to_tensor(observations)  # type: ignore[arg-type]
        q_values = model.q_net(tensors).cpu().numpy()
    return q_values if action_masks is None else np.where(action_masks, q_values, -np.inf)


def _get_greedy_actions(q_values: np.ndarray, first_action: int) -> np.ndarray:
    return select_greedy_actions(th.from_numpy(q_values)).numpy() + first_action


def _compute_final_value(model: DQN, env: VecEnv, info: dict[str, Any], mask_source: MaskSource | None) -> float:
    """The value of the state in which an episode was truncated."""
    observation, mask = info["terminal_observation"], None
    if mask_source is not None:
        normalizer = unwrap_vec_normalize(env)
        mask = mask_source.read_final(normalizer.unnormalize_obs(observation) if normalizer else observation, info)
    return _compute_q_values(model, observation, mask).max()


def _get_evaluation_epsilon(model: DQN, env: VecEnv) -> float:
    epsilon = getattr(model, "evaluation_eps", None)
    return (model.exploration_rate if epsilon is None else epsilon) if is_atari(env) else 0.0


def measure_values(
    model: DQN,
    env: GymEnv,
    n_episodes: int = 5,
    max_steps: int = MAX_EPISODE_STEPS,
    seed: int = 0,
    on_step: Callable[[VecEnvObs, np.ndarray, np.ndarray, np.ndarray], None] | None = None,
) -> ValueReport:
    """
    Act as the zoo evaluates (greedily, or on Atari at the evaluation epsilon), and compare values with returns.

    The env's action masks, if it has any, apply unless the model has ``use_action_masks=False`` or is SB3's ``DQN``.

    :param model: A ``DuelingDoubleDQN``, or SB3's ``DQN``
    :param env: Wrapped as in training. With several envs, the episodes are divided between them.
    :param n_episodes: Complete episodes to run; a lost life ends a return but not an episode
    :param max_steps: An episode is truncated after this many steps, and then has no score
    :param seed: Seed of the random actions
    :param on_step: Called before each step with the observations, the Q-values (``-inf`` for illegal actions), the
        zero-based actions, and whether each env still has an episode to finish
    """
    if n_episodes < 1 or max_steps < 1:
        raise ValueError(f"n_episodes and max_steps must be >= 1, got {n_episodes} and {max_steps}.")
    env = prepare_env(env)
    assert isinstance(env.action_space, gym.spaces.Discrete)
    explorer, first_action = EpsilonGreedy(env.action_space, np.random.default_rng(seed)), int(env.action_space.start)
    epsilon, has_lives = _get_evaluation_epsilon(model, env), is_atari(env)
    remaining_episodes = (n_episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
    episode_lengths, episode_rewards = np.zeros(env.num_envs, int), np.zeros(env.num_envs)
    steps_by_env: list[list[_Step]] = [[] for _ in range(env.num_envs)]
    scores, first_episode_length = [], 0

    observations = env.reset()
    mask_source = find_mask_source(env) if getattr(model, "use_action_masks", False) else None
    masks = None if mask_source is None else mask_source.read(env, observations)
    q = _compute_q_values(model, observations, masks)
    while remaining_episodes.any():
        actions = explorer.select_actions(partial(_get_greedy_actions, q, first_action), len(q), epsilon, masks)
        action_indices = actions - first_action
        if on_step is not None:
            on_step(observations, q, action_indices, remaining_episodes > 0)
        observations, rewards, dones, infos = env.step(actions)
        masks = None if mask_source is None else mask_source.read(env, observations, infos, dones)
        predicted, q = q[np.arange(len(q)), action_indices], _compute_q_values(model, observations, masks)
        episode_lengths += 1
        episode_rewards += rewards
        for index in remaining_episodes.nonzero()[0]:
            info, bootstrap_value = infos[index], np.nan
            is_episode_end = dones[index] and ("episode" in info or not has_lives)
            reached_step_limit = episode_lengths[index] >= max_steps and not is_episode_end
            if dones[index] and info.get("TimeLimit.truncated"):
                bootstrap_value = _compute_final_value(model, env, info, mask_source)
            elif reached_step_limit and not dones[index]:
                bootstrap_value = q[index].max()
            is_last = dones[index] or reached_step_limit
            if rewards[index] and getattr(model, "terminal_on_reward", False):
                is_last, bootstrap_value = True, np.nan
            step = _Step(float(predicted[index]), float(rewards[index]), is_last, float(bootstrap_value))
            steps_by_env[index].append(step)
            if index == 0 and (is_episode_end or reached_step_limit):
                first_episode_length = first_episode_length or len(steps_by_env[0])
            if is_episode_end:
                scores.append(info["episode"]["r"] if "episode" in info else episode_rewards[index])
                remaining_episodes[index] -= 1
                episode_lengths[index] = episode_rewards[index] = 0
            elif reached_step_limit:
                remaining_episodes[index] = 0

    steps = [step for env_steps in steps_by_env for step in env_steps]
    predicted = np.array([step.predicted for step in steps])
    return ValueReport(predicted, _compute_returns(steps, get_gamma(model)), np.array(scores), first_episode_length)


class OverestimationCallback(BaseCallback):
    """
    Logs ``value/predicted``, ``value/obtained`` and ``value/overestimation`` during training.

    :param eval_env: A separate env, wrapped as the training env is
    :param eval_freq: Timesteps, over all training envs, between measurements
    :param n_episodes: Episodes in a measurement
    :param max_steps: Limit on each episode's length
    """

    model: DQN

    def __init__(
        self, eval_env: GymEnv, eval_freq: int = 10_000, n_episodes: int = 5, max_steps: int = MAX_EPISODE_STEPS
    ) -> None:
        super().__init__()
        self.eval_env = prepare_env(eval_env)
        self.eval_freq = eval_freq
        self.n_episodes = n_episodes
        self.max_steps = max_steps

    def _on_step(self) -> bool:
        if self.num_timesteps % self.eval_freq < self.training_env.num_envs:
            if self.model.get_vec_normalize_env() is not None:
                sync_envs_normalization(self.training_env, self.eval_env)
            report = measure_values(self.model, self.eval_env, self.n_episodes, self.max_steps, self.n_calls)
            self.logger.record("value/predicted", float(report.predicted.mean()))
            self.logger.record("value/obtained", float(report.obtained.mean()))
            self.logger.record("value/overestimation", report.overestimation)
            self.logger.dump(self.num_timesteps)
        return True
