"""The search space of the zoo's ``-optimize``. The network and the cost of a step stay as the recipe has them."""

from typing import TYPE_CHECKING, Any

from sb3_dueling.zoo.recipes import Recipe, complete_overrides

if TYPE_CHECKING:
    from optuna import Trial


def sample_hyperparameters(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> Recipe:
    trial.suggest_float("learning_rate", 3e-5, 3e-3, log=True)
    trial.suggest_float("one_minus_gamma", 0.002, 0.05, log=True)
    trial.suggest_int("target_update_interval", 64, 8192, log=True)
    trial.suggest_float("exploration_fraction", 0.02, 0.4)
    trial.suggest_float("exploration_final_eps", 0.002, 0.1, log=True)
    if not additional_args["using_her_replay_buffer"]:
        trial.suggest_int("n_steps", 1, 10)
        trial.suggest_categorical("prioritized_replay", [False, True])
    return convert_trial_parameters(trial.params)


def convert_trial_parameters(parameters: dict[str, Any]) -> Recipe:
    """From a trial's parameters to the algorithm's arguments."""
    arguments = complete_overrides(dict(parameters))
    arguments["gamma"] = 1 - arguments.pop("one_minus_gamma")
    return arguments
