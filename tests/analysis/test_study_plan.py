"""Planning, resuming and scheduling a study, without starting a process."""

import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from helpers import PONG, CounterEnv

from sb3_dueling.analysis import run_study
from sb3_dueling.analysis.study import memory, workers
from sb3_dueling.analysis.study.plan import Job, plan_jobs
from sb3_dueling.analysis.study.runner import select_variants
from sb3_dueling.cli import main
from sb3_dueling.zoo.recipes import read_recipes
from sb3_dueling.zoo.run_directory import make_recipe_env

# The CartPole recipe of sb3-dueling 0.1.0, as its studies recorded it with -n 100
LEGACY_CONFIG = yaml.safe_load("""
{batch_size: 128, buffer_size: 100000, evaluation_eps: 0.0, exploration_final_eps: 0.02, exploration_steps: 10000,
 learning_rate: lin_2e-3, learning_starts: 1000, n_envs: 4, n_steps: 5, n_timesteps: 100, policy: MlpPolicy,
 policy_kwargs: 'dict(net_arch=[128, 128], standardise=True)', target_update_interval: 250, train_freq: [4, transition]}
""")
PLAIN_HEAD = "(dict(net_arch=[128, 128], standardise=True)) | ({'dueling': False})"


@pytest.fixture(autouse=True)
def started_jobs(monkeypatch):
    """Each trial is recorded, and ends at once without a result."""
    jobs = []

    def run_trial(executor, trial, stop_event):
        jobs.append(Job.read(trial.directory))
        (trial.directory / "log.txt").touch()

    monkeypatch.setattr(workers.LocalExecutor, "run_trial", run_trial)
    return jobs


def plan_job(text, env_id="CartPole-v1", **options):
    Path("study.yml").write_text(text)
    (job,) = plan_jobs([env_id], select_variants(None, "study.yml"), [1], **options)
    return job


def study(text, env_id="CartPole-v1", **options):
    Path("study.yml").write_text(text)
    defaults = {"seeds": [1], "n_timesteps": 100, "progress": False}
    return run_study([env_id], "out", study_file="study.yml", **defaults | options)


def write_legacy_run(variant, config, env_id="CartPole-v1", algo="dueling_ddqn"):
    directory = Path("out", env_id.replace("/", "-"), variant, "seed_1")
    directory.mkdir(parents=True)
    job = {"env_id": env_id, "variant": variant, "seed": 1, "algo": algo, "n_episodes": 20, "minutes": None}
    (directory / "job.yml").write_text(yaml.safe_dump(job | {"config": config}))
    (directory / "checkpoint.zip").touch()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (None, ["ddqn-n_steps_1", "ddqn-n_steps_2", "other"]),
        (["dqn", "ddqn"], ["dqn", "ddqn-n_steps_1", "ddqn-n_steps_2"]),
        (["ddqn-n_steps_2"], ["ddqn-n_steps_2"]),
    ],
)
def test_grid_is_selected_whole_or_by_variant(names, expected):
    Path("study.yml").write_text("ddqn: {n_steps: [1, 2]}\nother:")
    assert list(select_variants(names, "study.yml")) == expected


@pytest.mark.parametrize("overrides", ["", "{n_steps: 2}", "{n_steps: [2]}", "{policy_kwargs: 'dict(net_arch=[8])'}"])
@pytest.mark.parametrize(
    ("name", "double_q", "dueling"),
    [("dqn", False, False), ("ddqn", True, False), ("dueling_dqn", False, True), ("dueling_ddqn", True, True)],
)
def test_builtin_name_in_study_file_keeps_its_switches(name, double_q, dueling, overrides):
    config = plan_job(f"{name}: {overrides}").config
    assert (config["double_q"], eval(config["policy_kwargs"])["dueling"]) == (double_q, dueling)


def test_policy_kwargs_are_merged_with_recipe():
    expected = eval(read_recipes("dueling_ddqn")["CartPole-v1"]["policy_kwargs"]) | {"net_arch": [8]}
    assert eval(plan_job("small: {policy_kwargs: {net_arch: [8]}}").config["policy_kwargs"]) == expected


def test_exploration_fraction_replaces_exploration_steps_of_recipe():
    config = plan_job("slow: {exploration_fraction: 0.5}").config
    assert (config["exploration_fraction"], config.get("exploration_steps")) == (0.5, None)


@pytest.mark.parametrize(
    ("algorithm", "env_id"), [("dqn", "ALE/Pong-v5"), ("ppo", "ALE/Pong-v5"), ("qrdqn", "Pong-v4")]
)
def test_other_algorithm_gets_four_frames_per_step(algorithm, env_id):
    env = make_recipe_env(env_id, plan_job(f"other: {{algo: {algorithm}}}", env_id).config, {})
    env.reset()
    assert set(np.diff([env.step([0])[3][0]["frame_number"] for _ in range(5)])) == {4}


def test_env_kwargs_of_variant_override_those_of_study():
    job = plan_job("big: {env_kwargs: {size: 9}}", env_kwargs={"size": 3, "start": (0, 1)})
    assert job.get_env_kwargs() == {"size": 9, "start": (0, 1)}


def test_env_registered_by_zoo_is_known():
    assert plan_job("dqn:", "CartPoleNoVel-v1").name == "CartPoleNoVel-v1/dqn/seed_1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env Nothing-v1", "Nothing"),
        ("--env nowhere:Nothing-v1", "No module named 'nowhere'"),
        ("--variants dnq", "Unknown variant 'dnq'"),
        ("--file missing.yml", "missing.yml"),
        ("--minutes 0", "minutes must be > 0"),
        ("--seeds -1", "seeds from 0"),
        ("--evaluations 0", "n_evaluations must be > 0"),
        ("--runs-per-gpu 0", "runs_per_gpu must be >= 1"),
        ("--jobs 0", "n_jobs must be >= 1"),
        ("--env-kwargs size:object()", "must be a Python literal"),
    ],
)
def test_invalid_study_writes_nothing(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["study", "--env", "CartPole-v1", "--output", "out", *arguments.split()])
    assert not Path("out").exists()


@pytest.mark.parametrize("remaining_file", ["result.json", "checkpoint.zip"])
@pytest.mark.parametrize(
    ("text", "options", "setting"),
    [
        ("custom: {n_steps: 9}", {}, "n_steps"),
        ("custom:", {}, "n_steps"),
        ("custom: {n_steps: 7}", {"n_timesteps": 400}, "n_timesteps"),
        ("custom: {n_steps: 7}", {"n_episodes": 3}, "n_episodes"),
        ("custom: {n_steps: 7}", {"env_kwargs": {"sutton_barto_reward": True}}, "env_kwargs"),
    ],
)
def test_run_with_other_settings_is_rejected(text, options, setting, remaining_file):
    study("custom: {n_steps: 7}")
    Path("out/CartPole-v1/custom/seed_1", remaining_file).touch()
    with pytest.raises(ValueError, match=rf"other settings \({setting}\)"):
        study(text, **options)


def test_run_on_redefined_env_is_rejected(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Counter-v0", CounterEnv, kwargs={"length": 3})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    study("custom:", spec.id)
    Path("out/Counter-v0/custom/seed_1/result.json").touch()
    spec.kwargs["length"] = 4
    with pytest.raises(ValueError, match=r"other settings \(env_definition\)"):
        study("custom:", spec.id)


def test_run_without_progress_takes_new_settings(started_jobs):
    study("custom: {n_steps: 7}")
    study("custom: {n_steps: 9}")
    assert [job.config["n_steps"] for job in started_jobs] == [7, 9]


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("custom: {n_steps: 1}", {"n_steps": 1}),
        ("dueling_ddqn:", {}),
        ("dqn:", {"double_q": False, "policy_kwargs": PLAIN_HEAD}),
        ("ddqn: {policy_kwargs: {dueling: false}}", {"policy_kwargs": PLAIN_HEAD}),
    ],
)
def test_legacy_study_resumes_and_grows_with_its_own_recipes(text, overrides, started_jobs, monkeypatch):
    monkeypatch.setattr("sb3_dueling.analysis.study.plan.read_recipes", lambda algorithm: {"default": {"gamma": 0.5}})
    write_legacy_run(text.split(":")[0], LEGACY_CONFIG | overrides)
    study(text)
    study(text, seeds=[1, 2], n_jobs=1)
    assert [(job.seed, job.config["learning_rate"]) for job in started_jobs] == [
        (seed, "lin_2e-3") for seed in (1, 1, 2)
    ]


@pytest.mark.parametrize(("text", "overrides"), [("dqn:", {}), ("custom:", {"n_steps": 1})])
def test_legacy_run_with_other_settings_is_rejected(text, overrides):
    write_legacy_run(text.split(":")[0], LEGACY_CONFIG | overrides)
    with pytest.raises(ValueError, match="other settings"):
        study(text)


def test_legacy_zoo_dqn_is_rejected_only_where_it_skipped_frames_twice(started_jobs):
    for env_id in (PONG, "ALE/Pong-v5"):
        write_legacy_run("zoo", read_recipes("dqn")["atari"] | {"n_timesteps": 100}, env_id, "dqn")
    study("zoo: {algo: dqn}", PONG)
    with pytest.raises(ValueError, match=r"other settings \(env_wrapper\)"):
        study("zoo: {algo: dqn}", "ALE/Pong-v5")
    assert [job.env_id for job in started_jobs] == [PONG]


def test_memory_estimate_matches_sb3_buffer_up_to_run_length():
    job = plan_job("zoo: {algo: dqn, buffer_size: 1e6}", PONG, n_timesteps=200_000)
    assert memory.estimate_run_bytes(job) - memory.PROCESS_BYTES == 200_000 * 2 * 4 * 84 * 84


@pytest.mark.parametrize(("env_id", "low", "high"), [(PONG, 100, 1000), ("Noise-v0", 40 * 40 * 3, 2 * 40 * 40 * 3)])
def test_memory_estimate_follows_compressed_frame_size(env_id, low, high, monkeypatch):
    def make_noise_env():
        space = gym.spaces.Box(0, 255, (40, 40, 3), np.uint8)
        return gym.wrappers.TransformObservation(CounterEnv(), lambda _: space.sample(), space)

    monkeypatch.setitem(gym.registry, "Noise-v0", gym.envs.registration.EnvSpec("Noise-v0", make_noise_env))
    job = plan_job("large: {buffer_size: 1e6}", env_id, n_timesteps=10**7)
    assert low < (memory.estimate_run_bytes(job) - memory.PROCESS_BYTES) / 10**6 < high


@pytest.mark.parametrize(("limit_gb", "expected_count"), [(4, 1), (19, 2), (99, 4)])
def test_study_starts_only_runs_that_fit_in_memory(limit_gb, expected_count, monkeypatch):
    barrier, threads = threading.Barrier(expected_count, timeout=30), set()

    def run_trial(executor, trial, stop_event):
        threads.add(threading.current_thread())
        (trial.directory / "log.txt").write_text(f"Error: {barrier.wait()}")

    monkeypatch.setattr(workers.LocalExecutor, "run_trial", run_trial)
    monkeypatch.setattr(workers, "get_memory_limit", lambda: limit_gb * 10**9)
    # The zoo's DQN stores 100,000 transitions of two 28 kB observations: over 6 GB with its process.
    table = study("zoo: {algo: dqn}", PONG, seeds=[1, 2, 3, 4], n_timesteps=10**6, n_jobs=4)
    assert len(threads) == table["error"].nunique() == expected_count
