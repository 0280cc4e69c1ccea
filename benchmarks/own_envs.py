"""
Scores of the recipes on envs other than Atari, for docs/results.md.

    python benchmarks/own_envs.py {default,units,recipes} [--envs ID ...] [--seeds N ...] [-n STEPS]
    python benchmarks/own_envs.py {heuristics,random,mask_cost} [--envs ID ...]

The MiniGrid and MinAtar envs need `pip install minigrid minatar`.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward
from operations_envs import OperationsEnv
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.zoo.recipes import ALGORITHM_NAME, Recipe, read_recipes

OPERATIONS_ENV_IDS = ("Inventory-v0", "Storage-v0", "Maintenance-v0")
DEFAULT_STEP_COUNTS = {
    **dict.fromkeys(OPERATIONS_ENV_IDS, 30_000),
    **dict.fromkeys(("CartPole-v1", "Acrobot-v1", "LunarLander-v3", "FrozenLake-v1", "Taxi-v4"), 20_000),
    "MiniGrid-Empty-Random-6x6-v0": 6_000,
    "MiniGrid-DoorKey-5x5-v0": 15_000,
    "MinAtar/Breakout-v1": 20_000,
}
# Envs, agents and numbers of steps at which the agent has learned something
UNITS_CASES = (
    *product(("Inventory-v0", "Storage-v0", "CartPole-v1"), ["default"], [5_000]),
    *product(("Inventory-v0", "Storage-v0"), ["class"], [15_000]),
    ("Blackjack-v1", "class", 8_000),
)
# Factors of the rewards and of the observations
UNIT_SCALES = ((1, 1), (1000, 1), (0.001, 1), (1, 1000))
RECIPE_ENV_IDS = (
    *("Taxi-v4", "FrozenLake-v1", "LunarLander-v3"),
    *("MiniGrid-Empty-Random-6x6-v0", "MiniGrid-DoorKey-5x5-v0"),
)
# The default is 20. These envs' episodes are cheap, and vary more.
EPISODE_COUNTS = {
    **dict.fromkeys((*OPERATIONS_ENV_IDS, "FrozenLake-v1", "Taxi-v4", "MinAtar/Breakout-v1"), 100),
    "Blackjack-v1": 1000,
}
# By the start of the id, where the recipe has none. No policy takes MiniGrid's mission text or Blackjack's tuples.
ENV_WRAPPERS = {"MiniGrid": "minigrid.wrappers.ImgObsWrapper", "Blackjack": "gymnasium.wrappers.FlattenObservation"}
HEURISTIC_TUNING_SEEDS = range(100)


class Trial(NamedTuple):
    """``agent`` is a recipe's name, or ``"class"`` or ``"sb3"`` for the defaults of a constructor."""

    env_id: str
    agent: str
    step_count: int
    seed: int
    reward_scale: float = 1
    observation_scale: float = 1


def make_env(trial: Trial, recipe: Recipe) -> gym.Env:
    if trial.env_id.startswith("MinAtar") and trial.env_id not in gym.registry:
        from minatar.gym import register_envs

        register_envs()
    wrapper_name = ENV_WRAPPERS.get(trial.env_id.partition("-")[0])
    wrap_env = get_wrapper_class({"env_wrapper": wrapper_name} | recipe) or (lambda env: env)
    env = wrap_env(gym.make(trial.env_id))
    if trial.reward_scale != 1:
        env = TransformReward(env, lambda reward: reward * trial.reward_scale)
    if (scale := trial.observation_scale) != 1:
        space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = TransformObservation(env, lambda observation: observation * scale, space)
    return env


def create_model(trial: Trial, recipe: Recipe) -> DQN:
    settings = ExperimentManager._preprocess_schedules(dict(recipe))
    settings.pop("n_timesteps", None)
    settings.pop("env_wrapper", None)
    env = make_vec_env(partial(make_env, trial, recipe), settings.pop("n_envs", 1), trial.seed)
    if "policy_kwargs" in settings:
        settings["policy_kwargs"] = eval(settings["policy_kwargs"], {"nn": nn})
    policy = settings.pop("policy", "MlpPolicy")
    if trial.agent == "sb3":
        return DQN(policy, env, seed=trial.seed, device="cpu")
    is_grid = len(env.observation_space.shape) == 3
    return DuelingDoubleDQN("CnnPolicy" if is_grid else policy, env, seed=trial.seed, device="cpu", **settings)


def get_action_mask(env: gym.Env, info: dict[str, Any]) -> Any:
    return env.unwrapped.action_masks() if isinstance(env.unwrapped, OperationsEnv) else info.get("action_mask")


def get_evaluation_seeds(env_id: str) -> range:
    return range(10_000, 10_000 + EPISODE_COUNTS.get(env_id, 20))


def evaluate_model(model: DQN, trial: Trial, recipe: Recipe, uses_masks: bool) -> tuple[float, float]:
    """The mean greedy return in the env's original units, and the fraction of the actions that were illegal."""
    seeds = get_evaluation_seeds(trial.env_id)
    episodes = [(env := make_env(trial, recipe), *env.reset(seed=seed)) for seed in seeds]
    total_reward, illegal_count, step_count = 0.0, 0, 0
    while episodes:
        envs, observations, infos = zip(*episodes, strict=True)
        masks = list(map(get_action_mask, envs, infos, strict=True))
        options = {"action_masks": np.array(masks)} if uses_masks else {}
        actions, _ = model.predict(np.array(observations), deterministic=True, **options)
        episodes = []
        for env, action, mask in zip(envs, actions.tolist(), masks, strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            total_reward += float(reward)
            illegal_count += mask is not None and not mask[action]
            step_count += 1
            if not (terminated or truncated):
                episodes.append((env, observation, info))
    return total_reward / len(seeds) / trial.reward_scale, illegal_count / step_count


def run_trial(trial: Trial, recipe: Recipe) -> dict[str, float]:
    illegal_count = 0

    def count_illegal_actions(variables: dict[str, Any], _: dict[str, Any]) -> bool:
        nonlocal illegal_count
        illegal_count += sum(info.get("is_illegal", False) for info in variables["infos"])
        return True

    model = create_model(trial, recipe).learn(trial.step_count, count_illegal_actions)
    has_masks = getattr(model, "trained_with_masks", False)
    result = {"score": evaluate_model(model, trial, recipe, has_masks)[0]}
    if has_masks:
        result["unmasked_score"], result["unmasked_illegal_fraction"] = evaluate_model(model, trial, recipe, False)
    if trial.env_id in OPERATIONS_ENV_IDS:
        result["illegal_training_actions"] = illegal_count
    return result


def plan_trials(suite: str, seed: int) -> Iterator[Trial]:
    if suite == "default":
        for (env_id, step_count), agent in product(DEFAULT_STEP_COUNTS.items(), ("default", "sb3")):
            yield Trial(env_id, agent, step_count, seed)
    elif suite == "units":
        for case, scales in product(UNITS_CASES, UNIT_SCALES):
            yield Trial(*case, seed, *scales)
    else:
        recipes = read_recipes(ALGORITHM_NAME)
        for env_id in RECIPE_ENV_IDS:
            yield Trial(env_id, env_id, int(recipes[env_id]["n_timesteps"]), seed)


def report_trials(suite: str, env_ids: Sequence[str] | None, seeds: Sequence[int], step_count: int | None) -> None:
    recipes = read_recipes(ALGORITHM_NAME)
    for planned_trials in zip(*(plan_trials(suite, seed) for seed in seeds), strict=True):
        trials = [trial._replace(step_count=step_count or trial.step_count) for trial in planned_trials]
        if env_ids is None or trials[0].env_id in env_ids:
            print(", ".join(f"{name}={value}" for name, value in trials[0]._asdict().items() if name != "seed"))
            results = [run_trial(trial, recipes.get(trial.agent, {})) for trial in trials]
            for name in results[0]:
                values = [result[name] for result in results]
                print(f"  {name}: mean {np.mean(values):.6g}, seeds", *(f"{value:.6g}" for value in values), flush=True)


def evaluate_rule(env: gym.Env, select_action: Callable[[], int], seeds: Sequence[int]) -> float:
    total_reward = 0.0
    for seed in seeds:
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(select_action())
            total_reward += float(reward)
    return total_reward / len(seeds)


def report_heuristic(env_id: str) -> None:
    env = gym.make(env_id)
    rules = [partial(env.unwrapped.select_heuristic_action, *values) for values in env.unwrapped.heuristic_grid]
    best_rule = max(rules, key=lambda rule: evaluate_rule(env, rule, HEURISTIC_TUNING_SEEDS))
    score = evaluate_rule(env, best_rule, get_evaluation_seeds(env_id))
    print(f"{env_id}: {score:.0f} with {best_rule.args}, the best of {len(rules)}")


def report_random_policy(env_id: str) -> None:
    env, rng = gym.make(env_id), np.random.default_rng(0)

    def select_action() -> int:
        mask = get_action_mask(env, {})
        return rng.choice(env.action_space.n if mask is None else np.flatnonzero(mask))

    score = evaluate_rule(env, select_action, get_evaluation_seeds(env_id))
    print(f"{env_id}: {score:.6g} with random legal actions")


def report_mask_cost(env_id: str, turn_count: int = 20, turn_steps: int = 400) -> None:
    """Short alternating turns give both models the same machine load."""
    recipe = read_recipes(ALGORITHM_NAME)["default"] | {"exploration_fraction": None, "exploration_steps": 0}
    trial, rates = Trial(env_id, "default", 0, 0), defaultdict(list)
    models = {
        uses_masks: create_model(trial, recipe | {"use_action_masks": uses_masks, "learning_rate": 1e-3}).learn(1500)
        for uses_masks in (True, False)
    }
    for _, (uses_masks, model) in product(range(turn_count), models.items()):
        start = time.process_time()
        model.learn(turn_steps, reset_num_timesteps=False)
        rates[uses_masks].append(turn_steps / (time.process_time() - start))
    lower, median, upper = np.percentile(1 - np.divide(rates[True], rates[False]), [25, 50, 75])
    print(
        f"{env_id}: {np.median(rates[True]):.0f} steps/s with use_action_masks, {np.median(rates[False]):.0f} without;"
        f" cost {median:.1%}, quartiles {lower:.1%} to {upper:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=["heuristics", "random", "default", "units", "recipes", "mask_cost"])
    parser.add_argument("--envs", nargs="+", help="a subset of the suite's envs")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(31, 36))
    parser.add_argument("-n", type=int, dest="step_count", help="replaces the suite's numbers of steps")
    arguments = parser.parse_args()
    if arguments.suite == "heuristics":
        for env_id in arguments.envs or OPERATIONS_ENV_IDS:
            report_heuristic(env_id)
    elif arguments.suite == "random":
        for env_id in arguments.envs or (*OPERATIONS_ENV_IDS, "CartPole-v1", "Blackjack-v1"):
            report_random_policy(env_id)
    elif arguments.suite == "mask_cost":
        for env_id in arguments.envs or (*OPERATIONS_ENV_IDS, "Taxi-v4", "CartPole-v1"):
            report_mask_cost(env_id)
    else:
        report_trials(arguments.suite, arguments.envs, arguments.seeds, arguments.step_count)


if __name__ == "__main__":
    main()
