"""Small envs and helpers shared by the tests."""

import sys
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dueling import DuelingDoubleDQN

PONG = "PongNoFrameskip-v4"


class CounterEnv(gym.Env):
    """Observes ``[episode, step]`` and rewards the step number, so a stored transition shows whether it happened."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, length=7, action_space=None):
        self.action_space = action_space or spaces.Discrete(3)
        self.length, self.episode, self.actions = length, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(int(action))
        self.time += 1
        return np.array([self.episode, self.time], np.float32), float(self.time), False, self.time == self.length, {}


class SpriteEnv(gym.Env):
    """A dot at a random position on a fixed background."""

    action_space = spaces.Discrete(3)

    def __init__(self, shape=(36, 36, 1)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.background = np.random.default_rng(0).integers(0, 100, shape, np.uint8)

    def draw_screen(self):
        screen = self.background.copy()
        planes = screen if screen.ndim == 2 or screen.shape[0] > 4 else screen.transpose(1, 2, 0)
        planes[tuple(self.np_random.integers(36, size=2))] = 255
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_screen(), {}

    def step(self, action):
        end = self.np_random.integers(16)
        return self.draw_screen(), float(action == 1), end == 0, end == 1, {}


class MaskedEnv(gym.Env):
    """
    Each state has one illegal action, which would earn the most. The next action earns 1, and the others 0.

    :param source: How the mask is exposed: "method", "info", "observation" or None
    """

    action_space = spaces.Discrete(4, start=2)

    def __init__(self, source="method"):
        self.source, self.illegal_action_count = source, 0
        self.observation_space = spaces.Box(0, 1, (4,))
        if source == "observation":
            self.observation_space = spaces.Dict(state=self.observation_space, action_mask=spaces.MultiBinary(4))
        if source == "method":
            self.action_masks = self.get_mask

    def get_mask(self):
        return np.arange(4) != self.state

    def observe(self):
        self.state = int(self.np_random.integers(4))
        observation, mask = np.eye(4, dtype=np.float32)[self.state], self.get_mask().astype(np.int8)
        if self.source == "observation":
            return {"state": observation, "action_mask": mask}, {}
        return observation, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        offset = (action - 2 - self.state) % 4
        self.illegal_action_count += offset == 0
        self.time += 1
        observation, info = self.observe()
        return observation, [5.0, 1.0, 0.0, 0.0][offset], False, self.time == 5, info


class BanditEnv(gym.Env):
    """One-step episodes. ``draw(rng)`` returns an observation and the action that earns 1 there."""

    def __init__(self, observation_space, action_count, draw):
        self.observation_space, self.action_space, self.draw = observation_space, spaces.Discrete(action_count), draw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation, self.best_action = self.draw(self.np_random)
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.best_action), True, False, {}


def wrap_in_dict(env):
    space = spaces.Dict(image=env.observation_space, vector=spaces.Box(0, 255, (2,)), kind=spaces.Discrete(3, start=2))

    def convert(obs):
        return {"image": obs, "vector": obs.ravel()[:2].astype(np.float32), "kind": 2 + int(obs.argmax()) % 3}

    return gym.wrappers.TransformObservation(env, convert, space)


def make_stacked_sprite_env(n_envs=1):
    return VecFrameStack(make_vec_env(SpriteEnv, n_envs), 4)


OBSERVATION_KINDS = {
    "vector": ("MlpPolicy", lambda n_envs=1: make_vec_env("CartPole-v1", n_envs)),
    "image": ("CnnPolicy", make_stacked_sprite_env),
    "dict": ("MultiInputPolicy", lambda n_envs=1: make_vec_env(lambda: wrap_in_dict(SpriteEnv()), n_envs)),
}


def make_model(kind="vector", n_envs=1, algorithm=DuelingDoubleDQN, env=None, **settings):
    policy, make_env = OBSERVATION_KINDS[kind]
    defaults = {"buffer_size": 400, "learning_starts": 20, "batch_size": 8, "target_update_interval": 16, "seed": 0}
    if algorithm is DuelingDoubleDQN:
        defaults["cuda_fast_path"] = True
    return algorithm(policy, env or make_env(n_envs), **{"device": "cpu"} | defaults | settings)


def flatten_weights(model):
    return th.cat([tensor.cpu().flatten().float() for tensor in model.policy.state_dict().values()])


def flatten_parameters(model):
    return th.cat([parameter.detach().cpu().flatten() for parameter in model.policy.parameters()])


def prefer_action(model, index):
    """Makes the action at ``index`` greedy in every state."""
    model.q_net.q_net[-1].bias.data[index] += 100


class StepCallback(BaseCallback):
    """Calls ``function(model)``, and stops training if that returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


def run_zoo_script(script, *arguments):
    """Runs one of the zoo's scripts in this process."""
    from rl_zoo3.cli import main

    with patch.object(sys, "argv", ["rl_zoo3", script, *map(str, arguments)]):
        main()


def run_zoo_train(env_id, *arguments):
    run_zoo_script("train", "--algo", "dueling_ddqn", "--env", env_id, "--seed", 1, "--eval-freq", -1, *arguments)
