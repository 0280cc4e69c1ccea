"""Trains for a million steps, and prints the memory and the speed relative to a new model every 100,000.

python benchmarks/endurance.py

To finish in minutes, it replays recorded Pong frames in place of the emulator and updates every 256 steps.
"""

import gc
import time

import gymnasium as gym
import numpy as np
import psutil
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dueling import AtariPreprocessing, DuelingDoubleDQN

REPORT_INTERVAL, TIMED_STEPS = 100_000, 512


class RecordedEnv(gym.Env):
    def __init__(self, steps: list[tuple], game: gym.Env) -> None:
        self.steps, self.observation_space, self.action_space = steps, game.observation_space, game.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.remaining_steps = iter(self.steps[self.np_random.integers(100) :])
        return next(self.remaining_steps)[0], {}

    def step(self, action: int) -> tuple:
        return *next(self.remaining_steps)[:4], {}


if __name__ == "__main__":
    game = AtariPreprocessing(gym.make("PongNoFrameskip-v4"))
    game.reset(seed=0)
    steps = [game.step(0)]
    while not steps[-1][2]:
        steps.append(game.step(game.action_space.sample()))
    settings = {
        "buffer_size": REPORT_INTERVAL,
        "train_freq": (256, "transition"),
        "n_steps": 3,
        "prioritized_replay": True,
    }

    def make_model() -> DuelingDoubleDQN:
        env = VecFrameStack(make_vec_env(lambda: RecordedEnv(steps, game), 16), 4)
        return DuelingDoubleDQN("CnnPolicy", env, exploration_steps=0, seed=0, **settings).learn(512)

    def time_learning(model: DuelingDoubleDQN, step_count: int) -> float:
        start = time.process_time()
        model.learn(step_count, reset_num_timesteps=False)
        return time.process_time() - start

    model = make_model()
    for _ in range(10):
        model.learn(REPORT_INTERVAL - 10 * TIMED_STEPS, reset_num_timesteps=False)
        resident_megabytes, new_model = psutil.Process().memory_info().rss / 1e6, make_model()
        ratio = np.median(
            [time_learning(new_model, TIMED_STEPS) / time_learning(model, TIMED_STEPS) for _ in range(10)]
        )
        summary = f"{resident_megabytes:,.0f} MB, {ratio:.2f} of a new model's speed"
        print(f"{model.num_timesteps:>9,} steps: {summary}", flush=True)
        del new_model
        gc.collect()
