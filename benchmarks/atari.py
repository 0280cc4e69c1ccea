"""Trains the `atari` recipe through the zoo on games with sticky actions, and scores each final model.

python benchmarks/atari.py SEED ... [--games GAME ...] [-n STEPS] [--plot FILE]

Each run has one core. A run that is already in the output directory is not repeated.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure
from pong import score_run

from sb3_dueling.analysis.baselines import normalize_by_human
from sb3_dueling.zoo.recipes import ALGORITHM_NAME, read_recipes
from sb3_dueling.zoo.runs import open_run

# Training scores at 1M steps, means of five seeds, from Dopamine's baselines/atari/data (Google, Apache 2.0)
RAINBOW_SCORES = {
    "Asterix": 1030,
    "SpaceInvaders": 401,
    "Freeway": 27.7,
    "Breakout": 16.2,
    "Boxing": 8.7,
    "Pong": -16.7,
}
_EVALUATION_EPSILON = 0.01
_CURVE_POINT_COUNT = 8


class Job(NamedTuple):
    game: str
    seed: int
    step_count: int
    output_directory: Path

    @property
    def env_id(self) -> str:
        return f"ALE/{self.game}-v5"

    @property
    def directory(self) -> Path:
        return self.output_directory / f"{self.game}_{self.step_count}_{self.seed}"


def train_model(job: Job) -> Path:
    """Return the zoo's run directory. The recipe is passed as a file, so that a game's own recipe does not apply."""
    job.directory.mkdir(parents=True, exist_ok=True)
    recipe_path = job.directory / "recipe.yml"
    recipe = read_recipes(ALGORITHM_NAME)["atari"] | {"evaluation_eps": _EVALUATION_EPSILON}
    recipe_path.write_text(yaml.safe_dump({"atari": recipe}))
    arguments = ["--algo", ALGORITHM_NAME, "--env", job.env_id, "--seed", job.seed, "-n", job.step_count]
    arguments += ["-conf", recipe_path, "-f", job.directory, "--num-threads", 1, "--eval-freq", -1]
    with (job.directory / "log.txt").open("w") as log:
        subprocess.run([sys.executable, "-m", "rl_zoo3.train", *map(str, arguments)], stdout=log, check=True)
    return max((job.directory / ALGORITHM_NAME).iterdir(), key=lambda path: path.stat().st_mtime)


def run_job(job: Job) -> tuple[float, pd.DataFrame]:
    """The final model's mean score, and the training episodes."""
    scores_path, episodes_path = job.directory / "scores.txt", job.directory / "episodes.csv"
    if not scores_path.exists():
        run = open_run(train_model(job))
        assert run.directory is not None
        run.directory.read_episodes().to_csv(episodes_path, index=False)
        np.savetxt(scores_path, score_run(run, job.seed + 10_000), "%g")
    return float(np.loadtxt(scores_path).mean()), pd.read_csv(episodes_path)


def print_table(results: dict[Job, tuple[float, pd.DataFrame]]) -> None:
    rows = [
        (job.game, job.seed, score, float(normalize_by_human(job.env_id, np.array(score))), episodes["seconds"].max())
        for job, (score, episodes) in results.items()
    ]
    table = pd.DataFrame(rows, columns=["game", "seed", "score", "human_normalized", "seconds"])
    means = table.drop(columns="seed").groupby("game", sort=False).mean()
    print(table.round(2).to_string(index=False), means.assign(rainbow=RAINBOW_SCORES).round(2).to_string(), sep="\n\n")
    print(f"Median human-normalized score: {means['human_normalized'].median():.2f}")


def plot_curves(results: dict[Job, tuple[float, pd.DataFrame]], path: Path) -> None:
    games = list(dict.fromkeys(job.game for job in results))
    row_count = -(-len(games) // 3)
    figure = Figure(figsize=(9, 2.6 * row_count), layout="constrained")
    for index, game in enumerate(games, 1):
        axes = figure.add_subplot(row_count, 3, index, title=game, xlabel="Steps, in thousands")
        for job, (score, episodes) in results.items():
            if job.game == game:
                curve = episodes.groupby(episodes["steps"] * _CURVE_POINT_COUNT // (job.step_count + 1)).mean()
                (line,) = axes.plot(curve["steps"] / 1000, curve["score"], label=f"Training, seed {job.seed}")
                axes.plot(job.step_count / 1000, score, "o", color=line.get_color())
        if game in RAINBOW_SCORES:
            axes.axhline(RAINBOW_SCORES[game], color="gray", linestyle="--", label="Rainbow at 1M steps")
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="+", type=int, metavar="SEED")
    parser.add_argument("--games", nargs="+", default=list(RAINBOW_SCORES), metavar="GAME")
    parser.add_argument("-n", type=int, default=250_000, metavar="STEPS")
    parser.add_argument("--output", type=Path, default=Path("logs/atari"), metavar="DIRECTORY")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the training curves and the final scores")
    options = parser.parse_args()
    jobs = [Job(game, seed, options.n, options.output) for seed in options.seeds for game in options.games]
    with ProcessPoolExecutor() as executor:
        results = dict(zip(jobs, executor.map(run_job, jobs), strict=True))
    print_table(results)
    if options.plot:
        plot_curves(results, options.plot)
