"""Runs the zoo's Pong command for each seed, and scores each final model over 20 episodes.

python benchmarks/pong.py [SEED ...] [--env ID] [--baseline] [--plot FILE]
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch as th
from matplotlib.figure import Figure
from speed import WARM_UP_STEPS, create_game_case, get_settings, make_env
from stable_baselines3 import DQN

from sb3_dueling.analysis import measure_values
from sb3_dueling.zoo.run_directory import ZooRunDirectory
from sb3_dueling.zoo.runs import TrainedRun, open_run

COMMAND = [sys.executable, "-m", "rl_zoo3.train", "--algo", "dueling_ddqn"]
EPISODE_COUNT = 20
BASELINE_STEPS, TIMED_BASELINE_STEPS = 100_000, 2_500


def estimate_baseline_seconds() -> float:
    """What SB3's ``DQN`` needs for ``BASELINE_STEPS`` with the work of ``speed.py``, extrapolated from a short run."""
    case = create_game_case("Pong")
    model = DQN(env=make_env(case, "sb3"), **get_settings(case, "sb3")).learn(2 * WARM_UP_STEPS)
    start = time.perf_counter()
    model.learn(TIMED_BASELINE_STEPS, reset_num_timesteps=False)
    return (time.perf_counter() - start) * BASELINE_STEPS / TIMED_BASELINE_STEPS


def score_run(run: TrainedRun, seed: int) -> np.ndarray:
    # With more threads, torch's spin waits slow this severalfold if another seed shares the cores.
    thread_count = th.get_num_threads()
    th.set_num_threads(1)
    scores = measure_values(run.model, run.make_env(seed, EPISODE_COUNT), EPISODE_COUNT).scores
    th.set_num_threads(thread_count)
    return scores


def run_seed(env_id: str, seed: int, includes_baseline: bool) -> None:
    baseline_seconds = [estimate_baseline_seconds()] if includes_baseline else []
    command, start = [*COMMAND, "--env", env_id, "--seed", str(seed)], time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = time.perf_counter() - start
    baseline_seconds += [estimate_baseline_seconds()] if includes_baseline else []

    run = open_run(re.findall(r"Log path: (.*)", output)[0])
    assert run.directory is not None
    scores = score_run(run, seed + 10_000)
    # The last save comes after the last log line, and a short run has no other.
    checkpoint_seconds = max(map(float, re.findall(r"checkpoint_seconds *\| ([\d.e+-]+)", output)), default=0)
    print(f"Seed {seed}: {scores.mean():+.2f} (worst episode {scores.min():+.0f})", end=" ")
    print(f"in {seconds / 60:.1f} minutes, {checkpoint_seconds / seconds:.2%} of them in periodic checkpoints.")
    print("  Evaluations:", dict(run.directory.read_evaluations().itertuples(index=False)))
    if baseline_seconds:
        before, after = np.divide(baseline_seconds, 60)
        print(f"  SB3's DQN, {BASELINE_STEPS:,} steps: {before:.1f} minutes before the run, {after:.1f} after.")
        print(f"  The run took {seconds / np.mean(baseline_seconds):.2f} of their mean.")


def plot_runs(env_id: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    directories = sorted(Path("logs/dueling_ddqn").glob(f"{env_id.replace('/', '-')}_*"))
    for run in filter(None, map(ZooRunDirectory.find, directories)):
        episodes = run.read_episodes()
        scores = episodes["score"].rolling(run.config["n_envs"], min_periods=1).mean()
        axes.plot(episodes["steps"] / 1000, scores, label=f"Seed {run.arguments['seed']}")
    axes.set(xlabel="Steps, in thousands", ylabel="Training score", ylim=(-22, 22))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, metavar="SEED")
    parser.add_argument("--env", default="PongNoFrameskip-v4", metavar="ID")
    parser.add_argument("--baseline", action="store_true", help="time SB3's DQN before and after each run")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the training curve of each run of ID in logs/")
    options = parser.parse_args()
    for seed in options.seeds:
        run_seed(options.env, seed, options.baseline)
    if options.plot:
        plot_runs(options.env, options.plot)
