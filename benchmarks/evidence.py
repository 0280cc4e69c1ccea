"""
The effect of the dueling head and of double targets as the number of actions grows, for docs/results.md.

    python benchmarks/evidence.py {dueling,double} [--seeds N ...] [--target-update-interval STEPS] [--output DIRECTORY]

Training actions are uniformly random, so both variants of a seed learn from the same transitions.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium.wrappers import TimeLimit
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env
from tabular_envs import GAMMA, TabularEnv, make_corridor, make_stopping_problem

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.analysis.statistics import Estimate, compute_estimate

STEP_COUNT, MEASUREMENT_INTERVAL, ENV_COUNT, EPISODE_LENGTH = 6_000, 200, 4, 10
SETTINGS = {
    "gamma": GAMMA,
    "learning_rate": 1e-3,
    "buffer_size": STEP_COUNT,
    "train_freq": (4, "transition"),
    "exploration_final_eps": 1.0,
}
METRIC_LABELS = {
    "error": "Root mean square error of Q",
    "overestimation": "Overestimation of the state values",
    "regret": "Optimal return minus the greedy policy's",
}


class Experiment(NamedTuple):
    """``variants`` holds the constructor's arguments for the baseline, then for the method."""

    title: str
    make_env: Callable[[int], TabularEnv]
    action_counts: tuple[int, ...]
    target_update_interval: int
    metrics: tuple[str, ...]
    variants: dict[str, dict[str, Any]]


EXPERIMENTS = {
    "dueling": Experiment(
        "Corridor with redundant actions",
        make_corridor,
        (5, 10, 20, 40, 80),
        # A value moves back by one cell with each update of the target network.
        100,
        ("error", "regret"),
        {
            # One more hidden unit has at least as many parameters as the dueling head's value output.
            "Plain head": {"policy_kwargs": {"dueling": False, "net_arch": [64, 65]}},
            "Dueling head": {"policy_kwargs": {"dueling": True, "net_arch": [64, 64]}},
        },
    ),
    "double": Experiment(
        "Stopping problem with noisy rewards",
        make_stopping_problem,
        (4, 8, 16, 32, 64),
        500,
        ("overestimation", "regret"),
        {"Single target": {"double_q": False}, "Double target": {"double_q": True}},
    ),
}


def measure_q_values(env: TabularEnv, predicted: np.ndarray) -> dict[str, float]:
    optimal = env.optimal_q_values
    return {
        "error": float(np.sqrt(np.mean((predicted - optimal) ** 2))),
        "overestimation": float(np.mean(predicted.max(axis=1) - optimal.max(axis=1))),
        "regret": env.compute_greedy_return(optimal) - env.compute_greedy_return(predicted),
    }


def run_trial(experiment: Experiment, variant: str, action_count: int, seed: int) -> dict[str, float]:
    """Each metric's mean over training."""
    vec_env = make_vec_env(lambda: TimeLimit(experiment.make_env(action_count), EPISODE_LENGTH), ENV_COUNT, seed)
    settings = SETTINGS | experiment.variants[variant] | {"target_update_interval": experiment.target_update_interval}
    model = DuelingDoubleDQN("MlpPolicy", vec_env, seed=seed, device="cpu", **settings)
    env, measurements = experiment.make_env(action_count), []

    def record_measurement(*_: dict[str, Any]) -> bool:
        if model.num_timesteps % MEASUREMENT_INTERVAL == 0:
            measurements.append(measure_q_values(env, model.predict_values(np.arange(env.state_count)).q))
        return True

    model.learn(STEP_COUNT, record_measurement)
    return pd.DataFrame(measurements).mean().to_dict()


def run_experiment(experiment: Experiment, seeds: Sequence[int]) -> pd.DataFrame:
    """One row for each action count and seed, and one column for each metric and variant."""
    levels = (experiment.variants, experiment.action_counts, seeds)
    index = pd.MultiIndex.from_product(levels, names=("variant", "action_count", "seed"))
    return pd.DataFrame([run_trial(experiment, *trial) for trial in index], index).unstack("variant")


def estimate_means(values: pd.Series) -> dict[int, Estimate]:
    return {count: compute_estimate([group], np.mean) for count, group in values.groupby("action_count")}


def print_results(experiment: Experiment, results: pd.DataFrame) -> None:
    baseline, method = experiment.variants
    for metric in experiment.metrics:
        # The seeds are paired, so the interval is that of their differences.
        table = results[metric][[baseline, method]].assign(Difference=lambda table: table[method] - table[baseline])
        columns = {name: pd.Series(estimate_means(values)).map(str) for name, values in table.items()}
        print(METRIC_LABELS[metric], pd.DataFrame(columns).to_string(), sep="\n")


def plot_results(experiment: Experiment, results: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    seed_count = len(results.index.unique("seed"))
    figure.suptitle(f"{experiment.title}: means of {seed_count} seeds, with 95% intervals")
    for axes, metric in zip(figure.subplots(ncols=len(experiment.metrics)), experiment.metrics, strict=True):
        for variant, marker in zip(experiment.variants, "so", strict=True):
            means, lows, highs = zip(*estimate_means(results[metric, variant]).values(), strict=True)
            axes.plot(experiment.action_counts, means, marker=marker, label=variant)
            axes.fill_between(experiment.action_counts, lows, highs, alpha=0.2)
        axes.set(xscale="log", xlabel="Actions")
        axes.set_title(METRIC_LABELS[metric], fontsize="medium")
        axes.set_xticks(experiment.action_counts, map(str, experiment.action_counts))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 2100, 100))
    parser.add_argument("--target-update-interval", type=int, help="replaces the experiment's")
    parser.add_argument("--output", type=Path, default=Path(), help="directory for evidence_EXPERIMENT.png")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    experiment = EXPERIMENTS[arguments.experiment]
    if arguments.target_update_interval:
        experiment = experiment._replace(target_update_interval=arguments.target_update_interval)
    results = run_experiment(experiment, arguments.seeds)
    print_results(experiment, results)
    plot_results(experiment, results, arguments.output / f"evidence_{arguments.experiment}.png")


if __name__ == "__main__":
    main()
