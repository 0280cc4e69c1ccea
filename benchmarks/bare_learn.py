"""Runs ``learn()`` with the class's defaults on Pong to its end, and scores the final model.

python benchmarks/bare_learn.py SEED
"""

import sys
import time

import numpy as np
import psutil
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dueling import DuelingDoubleDQN, make_atari

ENV_ID = "PongNoFrameskip-v4"

if __name__ == "__main__":
    seed = int(sys.argv[1])
    model = DuelingDoubleDQN("CnnPolicy", ENV_ID, seed=seed, verbose=1, stats_window_size=8).learn()
    print(f"{model.num_timesteps:,} steps, {time.process_time() / 60:.0f} CPU minutes")
    print(f"{psutil.Process().memory_info().rss / 1e9:.1f} GB resident")
    model.save_checkpoint(f"logs/bare_learn_{seed}")
    scores, _ = evaluate_policy(model, make_atari(ENV_ID, 10, seed + 10_000), 20, return_episode_rewards=True)
    print(f"Mean score {np.mean(scores):.2f}: {scores}")
