"""Studies whose runs are real processes."""

import secrets
import signal
import threading
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.analysis.study.progress import read_step_count
from sb3_dueling.analysis.study.trial import StopAfter
from sb3_dueling.cli import main
from sb3_dueling.zoo.run_directory import ZooRunDirectory

ENV_MODULE = """
from pathlib import Path

import gymnasium as gym


class PayoutEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, payout_file):
        self.payout = float(Path(payout_file).read_text())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.payout, False, False, {}


gym.register("Payout-v0", PayoutEnv, max_episode_steps=8)
"""
STALL_MODULE = """
import time
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback


class Stall(BaseCallback):
    # Slows the first two attempts down after 100 steps. A Ray node sends its files when a zip appears.
    def _on_step(self):
        attempt = len(list(Path("dueling_ddqn").iterdir()))
        if attempt < 3 and self.n_calls >= 100:
            Path(f"stalled_{attempt}.zip").touch()
            time.sleep(0.5)
        return True
"""
STUDY_FILE = "ddqn: {n_envs: 1}\nzoo_dqn: {algo: dqn}\nbroken: {loss: <b>}"
STUDY_ARGUMENTS = [
    *["study", "--env", "payout_env:Payout-v0", "--env-kwargs", "payout_file:'payout.txt'", "--file", "study.yml"],
    *["--seeds", "1", "--episodes", "2", "-n", "200", "--threshold", "20", "--output", "out"],
]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """The working directory of a finished study, on an env from a module in it that reads a file in it."""
    with chdir(tmp_path_factory.mktemp("study")):
        Path("payout_env.py").write_text(ENV_MODULE)
        Path("payout.txt").write_text("3")
        Path("study.yml").write_text(STUDY_FILE)
        with pytest.raises(SystemExit, match="1 of the runs failed"):
            main(STUDY_ARGUMENTS)
        Path("out/results.csv").rename("first_results.csv")
        Path("out/report.html").rename("first_report.html")
        return Path.cwd()


@pytest.fixture
def results(study_directory):
    return pd.read_csv(study_directory / "first_results.csv", index_col="variant")


@pytest.mark.parametrize("variant", ["ddqn", "zoo_dqn"])
def test_results_match_custom_env(variant, results):
    # An episode is 8 steps that pay 3 each, and the threshold needs a mean over 10 episodes.
    assert results.loc[variant, ["steps", "score", "steps_to_threshold"]].tolist() == [200, 24, 80]
    assert results.loc[variant, "overestimation"] < 0


def test_run_trains_its_variant(study_directory, results):
    model = DuelingDoubleDQN.load(study_directory / "out" / results.loc["ddqn", "folder"] / "Payout-v0.zip")
    assert (model.double_q, model.q_net.options.dueling, model.n_envs) == (True, False, 1)


def test_failed_run_is_reported_as_text(study_directory, results):
    assert "loss must be" in results.loc["broken", "error"]
    page = (study_directory / "first_report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_plot_is_written(study_directory):
    assert (study_directory / "out/Payout-v0.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("variant", ["ddqn", "zoo_dqn"])
def test_evaluations_are_in_csv_and_tensorboard(study_directory, variant):
    directory = study_directory / "out/Payout-v0" / variant / "seed_1"
    curve = pd.read_csv(directory / "evaluations.csv")
    assert curve[["steps", "score"]].to_numpy().tolist() == [[steps, 24] for steps in range(20, 201, 20)]
    events = EventAccumulator(str(next(directory.glob("tensorboard/*")))).Reload()
    assert [(event.step, event.value) for event in events.Scalars("eval/mean_reward")][-1] == (200, 24)
    assert [event.step for event in events.Scalars("rollout/ep_rew_mean")] == [100, 200]
    assert read_step_count(directory) == 200


def test_hyperparameters_are_in_tensorboard(study_directory):
    (directory,) = study_directory.glob("out/Payout-v0/ddqn/seed_1/tensorboard/*")
    content = EventAccumulator(str(directory)).Reload().PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert HParamsPluginData.FromString(content).session_start_info.hparams["n_steps"].number_value == 3


def test_finished_runs_are_skipped_and_their_scores_printed(study_directory, results, monkeypatch, capsys):
    monkeypatch.chdir(study_directory)
    main([*STUDY_ARGUMENTS, "--variants", "ddqn", "zoo_dqn"])
    assert pd.read_csv("out/results.csv")["folder"].tolist() == results["folder"][:2].tolist()
    assert not list(Path("out").rglob("Payout-v0_2"))
    assert "Payout-v0  ddqn     1      24.0\nPayout-v0  zoo_dqn  1      24.0\n" in capsys.readouterr().out


@pytest.fixture
def ray_address(monkeypatch):
    # Keeps Ray on loopback. Its API server would query cloud metadata hosts, even with usage statistics off.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    yield cluster.address
    cluster.shutdown()


def run_until_file_exists(arguments, path):
    has_exited = threading.Event()

    def send_sigterm():
        while not has_exited.wait(0.05):
            if path.exists():
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    threading.Thread(target=send_sigterm).start()
    try:
        with pytest.raises(SystemExit, match="130"):
            main(arguments)
    finally:
        has_exited.set()


def test_stopped_study_resumes_on_either_executor(ray_address):
    Path("stall.py").write_text(STALL_MODULE)
    Path("study.yml").write_text("stalling: {n_envs: 1, train_freq: 1, callback: stall.Stall}")
    arguments = ["study", "--env", "CartPole-v1", "--file", "study.yml", "--output", "out"]
    arguments += ["--seeds", "1", "--episodes", "1", "-n", "600", "--minutes", "60"]
    directory = Path("out/CartPole-v1/stalling/seed_1")
    run_until_file_exists([*arguments, "--ray-address", ray_address], directory / "stalled_1.zip")
    run_until_file_exists(arguments, directory / "stalled_2.zip")
    main([*arguments, "--ray-address", ray_address])

    (row,) = pd.read_csv("out/results.csv").itertuples()
    models = [DuelingDoubleDQN.load(path) for path in sorted(directory.glob("dueling_ddqn/*/checkpoint.zip"))]
    assert [model._num_timesteps_at_start for model in models] == [0, *(model.num_timesteps for model in models[:2])]
    assert models[2].num_timesteps == row.steps == 600
    run_directory = ZooRunDirectory.find(Path("out", row.folder))
    assert run_directory.read_episodes()["steps"].iloc[0] < models[0].num_timesteps
    assert pd.read_csv(directory / "evaluations.csv")["steps"].tolist() == list(range(60, 601, 60))
    (time_limit,) = run_directory.config["callback"][-1].values()
    assert 0 < time_limit["seconds"] < 3600


def test_time_limit_ends_training():
    assert make_model().learn(10**9, StopAfter(0)).num_timesteps == 1
