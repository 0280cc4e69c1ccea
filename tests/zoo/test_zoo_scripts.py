"""The zoo's own scripts, run with ``--algo dueling_ddqn``."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import PONG, run_zoo_script, run_zoo_train

from sb3_dueling import DuelingDoubleDQN, register
from sb3_dueling.analysis.study.variants import apply_overrides
from sb3_dueling.zoo.recipes import read_recipes
from sb3_dueling.zoo.run_directory import ZooRunDirectory

# The zoo shows plots, which a test has no screen for, and uses an experimental Optuna option.
pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg", "ignore:.*multivariate")
RUNS = Path("logs/dueling_ddqn")
RECIPES = read_recipes("dueling_ddqn")
EXAMPLE_ENVS = {"atari": "ALE/Breakout-v5", "default": "CliffWalking-v1"}


def load_final_model(pattern="*_1"):
    return DuelingDoubleDQN.load(ZooRunDirectory.find(next(RUNS.glob(pattern))).final_model_path)


@pytest.mark.parametrize("entry", RECIPES)
def test_recipe_keeps_update_ratio_at_other_n_envs(entry):
    import gymnasium as gym
    import rl_zoo3.import_envs  # noqa: F401

    env_id = EXAMPLE_ENVS.get(entry, entry)
    if env_id not in gym.registry:
        pytest.skip(f"The package that registers {env_id} is not installed.")
    run_zoo_train(env_id, "-n", 96, "-params", "n_envs:3", "learning_starts:0", "batch_size:4")
    model, recipe = load_final_model(), RECIPES[entry]
    assert model._n_updates == model.num_timesteps // recipe["train_freq"][0] * recipe.get("gradient_steps", 1) > 0
    assert model.evaluation_eps <= 0.001


def test_papers_recipe_trains():
    run_zoo_train(PONG, "-n", 8, "-conf", "papers", "-params", "learning_starts:4")
    model = load_final_model()
    assert (model._n_updates, model.q_net.features_extractor.features_dim) == (1, 1024)


def test_exploration_fraction_replaces_exploration_steps_of_recipe():
    run_zoo_train("CartPole-v1", "-n", 8, "-params", "exploration_fraction:0.3")
    model = load_final_model()
    assert (model.exploration_fraction, model.exploration_steps) == (0.3, None)


@pytest.mark.parametrize(("overrides", "expected"), [({"n_steps": 1}, (None, 0.5)), ({"gamma": 0.9}, (10, None))])
def test_override_removes_its_annealing_of_recipe(overrides, expected):
    recipe = {"policy": "MlpPolicy", "n_timesteps": 8, "initial_n_steps": 10, "n_steps": 3, "initial_gamma": 0.5}
    Path("custom.yml").write_text(f"default: {recipe}")
    run_zoo_train("CartPole-v1", "-conf", "custom.yml", "-params", *(f"{key}:{overrides[key]}" for key in overrides))
    for settings in (vars(load_final_model()), apply_overrides(recipe, overrides)):
        assert (settings["initial_n_steps"], settings["initial_gamma"]) == expected


def test_default_recipe_trains_on_dict_observations():
    wrapper = "{'gymnasium.wrappers.TimeAwareObservation':{'flatten':False}}"
    run_zoo_train("CartPole-v1", "-n", 8, "-params", f"env_wrapper:{wrapper}")
    assert set(load_final_model().observation_space) == {"obs", "time"}


def test_train_accepts_zoo_options():
    Path("custom.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 300, n_envs: 1, gamma: 0.5}")
    options = ["-conf", "custom.yml", "--vec-env", "subproc", "-P", "-tb", "board", "--save-replay-buffer"]
    run_zoo_train("CartPole-v1", *options, "--log-interval", 1)
    model = load_final_model()
    model.load_replay_buffer(RUNS / "CartPole-v1_1/replay_buffer.pkl")
    assert (model.gamma, model.replay_buffer.size()) == (0.5, 300)
    assert b"train/action_gap" in next(Path("board").rglob("events*")).read_bytes()


def test_enjoy_and_plot_scripts_read_run(capsys):
    from matplotlib import pyplot

    run_zoo_train("CartPole-v1", "-n", 600, "--eval-freq", 300)
    run_zoo_script("enjoy", "--algo", "dueling_ddqn", "--env", "CartPole-v1", "-f", "logs", "--no-render", "-n", 600)
    assert "Mean reward" in capsys.readouterr().out
    selection = ["-a", "dueling_ddqn", "-e", "CartPole-v1", "-f", "logs"]
    run_zoo_script("all_plots", *selection, "--no-display", "-o", "results")
    assert re.search(r"CartPole-v1 *\|\d+ \+/-", capsys.readouterr().out)
    run_zoo_script("plot_train", *selection, "-w", 2)
    assert len(pyplot.gca().lines[-1].get_xdata()) > 5


@pytest.mark.parametrize("batched", [False, True])
def test_v5_id_has_four_frames_per_step_in_training_and_evaluation(batched):
    options = ["--env-kwargs", "max_num_frames_per_episode:400", "-params", "n_envs:1", f"batched:{batched}"]
    run_zoo_train("ALE/Pong-v5", "-n", 200, "--eval-freq", 200, "--eval-episodes", 1, *options)
    directory = ZooRunDirectory.find(RUNS / "ALE-Pong-v5_1")
    # Monitor counts frames only where the game's own frame skip is off.
    assert np.load(directory.path / "evaluations.npz")["ep_lengths"].item() == 400
    assert directory.read_episodes()["steps"].tolist() == pytest.approx([95, 190], abs=10)


def test_record_video_uses_standard_wrappers_after_batched_training(monkeypatch):
    import runpy

    import imageio_ffmpeg

    run_zoo_train("ALE/Pong-v5", "-n", 2, "-params", "n_envs:1", "batched:True")
    arguments = ["--env", "ALE/Pong-v5", "--algo", "dueling_ddqn", "-f", "logs", "-n", "20"]
    monkeypatch.setattr(sys, "argv", ["record_video", *arguments])
    runpy.run_module("rl_zoo3.record_video", run_name="__main__")
    assert imageio_ffmpeg.count_frames_and_secs(next(RUNS.glob("*/videos/*.mp4")))[0] >= 20


def test_bundled_agent_wins_game_within_steps_of_make_enjoy(capsys):
    root = Path(__file__).parents[2]
    step_count = re.search(r"rl-trained-agents -n (\d+)", (root / "Makefile").read_text())[1]
    options = ["-f", root / "rl-trained-agents", "-n", step_count, "--no-render"]
    run_zoo_script("enjoy", "--algo", "dueling_ddqn", "--env", PONG, *options)
    assert float(re.search(r"Atari Episode Score: (\S+)", capsys.readouterr().out)[1]) >= 15


def test_train_loads_optimized_trial():
    import optuna

    study = ["--storage", "sqlite:///trials.db", "--study-name", "s", "-n", 200]
    search = ["-optimize", "--n-trials", 2, "--n-jobs", 2, "--no-optim-plots", "-params", "learning_starts:150"]
    run_zoo_train("CartPole-v1", *study, *search)
    run_zoo_train("CartPole-v1", *study, "--trial-id", 1)
    sampled, model = optuna.load_study(study_name="s", storage=study[1]).trials[1].params, load_final_model("*_2")
    assert (model.n_steps, model.gamma) == (sampled["n_steps"], 1 - sampled["one_minus_gamma"])
    assert model.q_net.net_arch == eval(RECIPES["CartPole-v1"]["policy_kwargs"])["net_arch"]


def test_zoo_dqn_is_unchanged(capsys):
    from rl_zoo3 import ALGOS
    from stable_baselines3 import DQN

    register()
    run_zoo_script("train", "--algo", "dqn", "--env", "CartPole-v1", "-n", 100, "--eval-freq", -1)
    assert str(Path("rl_zoo3/hyperparams/dqn.yml")) in capsys.readouterr().out
    assert ALGOS["dqn"] is DQN
    assert {path.name for path in Path("logs/dqn").glob("*/*.*")} == {"CartPole-v1.zip", "0.monitor.csv"}


def test_recipes_are_found_in_git_clone_of_zoo():
    import rl_zoo3

    # In a clone, the recipes are beside the package, which the working directory makes importable.
    shutil.copytree(Path(rl_zoo3.__file__).parent, "rl_zoo3")
    shutil.move("rl_zoo3/hyperparams", "hyperparams")
    script = (
        "from rl_zoo3.train import train; train(); from sb3_dueling.analysis.study.plan import plan_jobs;"
        "print(plan_jobs(['CartPole-v1'], {'zoo': {'algo': 'dqn'}}, [1])[0].config['gamma'])"
    )
    Path("hyperparams/dqn.yml").write_text("CartPole-v1: {gamma: 0.125}")
    command = [sys.executable, "-c", script, "--algo", "dueling_ddqn", "--env", "CartPole-v1", "-n", "8"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert load_final_model().num_timesteps == 8
    assert output.endswith("0.125\n")


def test_import_failure_does_not_break_zoo():
    script = "import sys; sys.modules['sb3_dueling'] = None; import rl_zoo3; print(sorted(rl_zoo3.ALGOS))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "'ppo'" in result.stdout
    assert "could not register" in result.stderr
