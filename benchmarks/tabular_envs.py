"""Two small Markov decision processes whose values can be computed exactly, for evidence.py."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GAMMA = 0.9
# GAMMA ** 300 is below 1e-13.
_VALUE_ITERATION_COUNT = 300


class TabularEnv(gym.Env):
    """
    An episode starts in a uniformly random state.

    :param transitions: Probabilities by state, action and next state. What a row lacks to 1 is that of termination.
    :param mean_rewards: By state and action
    :param reward_deviation: Standard deviation of the Gaussian noise on the rewards
    """

    def __init__(self, transitions: np.ndarray, mean_rewards: np.ndarray, reward_deviation: float = 0) -> None:
        self.transitions, self.mean_rewards, self.reward_deviation = transitions, mean_rewards, reward_deviation
        self.state_count, action_count = mean_rewards.shape
        self.observation_space, self.action_space = spaces.Discrete(self.state_count), spaces.Discrete(action_count)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = int(self.np_random.integers(self.state_count))
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        reward = self.np_random.normal(self.mean_rewards[self._state, action], self.reward_deviation)
        index = int(self.transitions[self._state, action].cumsum().searchsorted(self.np_random.random(), "right"))
        terminated = index == self.state_count
        if not terminated:
            self._state = index
        return self._state, reward, terminated, False, {}

    @cached_property
    def optimal_q_values(self) -> np.ndarray:
        q_values = self.mean_rewards
        for _ in range(_VALUE_ITERATION_COUNT):
            q_values = self.mean_rewards + GAMMA * self.transitions @ q_values.max(axis=1)
        return q_values

    def compute_greedy_return(self, q_values: np.ndarray) -> float:
        """The expected discounted return, over the start states, of the policy that is greedy in ``q_values``."""
        pairs = np.arange(self.state_count), q_values.argmax(axis=1)
        coefficients = np.eye(self.state_count) - GAMMA * self.transitions[pairs]
        return float(np.linalg.solve(coefficients, self.mean_rewards[pairs]).mean())


def make_corridor(action_count: int) -> TabularEnv:
    """
    A vertical, a horizontal and another vertical section, as in Wang et al. (2016), but of 16 cells in all.

    The first four actions move up, right, down and left, and the others do nothing. Leaving the last cell upwards
    gives a reward of 1, and ends the episode.
    """
    cells = [*((0, y) for y in range(4)), *((x, 4) for x in range(8)), *((7, y) for y in range(5, 9))]
    moves = [(0, 1), (1, 0), (0, -1), (-1, 0), *[(0, 0)] * (action_count - 4)]
    transitions, rewards = np.zeros((len(cells), action_count, len(cells))), np.zeros((len(cells), action_count))
    for state, (x, y) in enumerate(cells):
        for action, (delta_x, delta_y) in enumerate(moves):
            destination = x + delta_x, y + delta_y
            transitions[state, action, cells.index(destination) if destination in cells else state] = 1
    transitions[-1, 0], rewards[-1, 0] = 0, 1
    return TabularEnv(transitions, rewards)


def make_stopping_problem(action_count: int) -> TabularEnv:
    """
    Action 0 ends the episode, for a mean reward of 0. The others are equivalent, and lead to a uniformly random state.

    Their mean reward depends on the state, so that stopping is optimal in five of the eight. Overestimated values
    make the policy stop too rarely, and underestimated values too often.
    """
    state_rewards = np.linspace(-1.5, 0.5, 8)
    transitions = np.full((len(state_rewards), action_count, len(state_rewards)), 1 / len(state_rewards))
    rewards = np.tile(state_rewards[:, None], action_count)
    transitions[:, 0], rewards[:, 0] = 0, 0
    return TabularEnv(transitions, rewards, reward_deviation=1)
