import re
import time
from base64 import b64encode
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch as th
from helpers import PONG, CounterEnv, SpriteEnv, make_model, run_zoo_train
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.analysis import explain, pages, saliency
from sb3_dueling.analysis.baselines import normalize_by_human
from sb3_dueling.analysis.progress_bars import create_progress_bar
from sb3_dueling.cli import main
from sb3_dueling.zoo.runs import open_run

# The shortest evaluation and video
QUICK = {"n_episodes": 1, "video_steps": 2, "progress": False}


def count_video_frames(path):
    return imageio_ffmpeg.count_frames_and_secs(Path(path).resolve())[0]


def test_zoo_run_of_pong_gets_video_gif_and_self_contained_page():
    run_zoo_train(PONG, "-n", 208, "--env-kwargs", "max_num_frames_per_episode:300", "-params", "n_envs:1")
    options = ["--output", "out", "--episodes", "2", "--video-steps", "30", "--gif", "1"]
    main(["explain", f"logs/dueling_ddqn/{PONG}_1", *options])
    page = Path("out/report.html").read_text()
    assert "Human-normalized" in page
    assert ">Dueling Double DQN after 208 agent steps" in page
    assert page.count('src="data:') == page.count("src=") == 3
    assert b64encode(Path("out/agent.mp4").read_bytes()).decode() in page
    assert count_video_frames("out/agent.mp4") == 30
    assert Path("out/agent.gif").read_bytes().startswith(b"GIF")


def test_file_names_stay_text():
    make_model().save("<script>.zip")
    explain("<script>.zip", "-out", "CartPole-v1", **QUICK)
    page = Path("-out/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert count_video_frames("-out/agent.mp4") == 2


def read_rows(heading):
    """The text of each cell of the page's table beneath ``heading``."""
    table = re.search(f"<h2>{heading}</h2>.*?</table>", Path("out/report.html").read_text(), re.DOTALL)[0]
    rows = [re.findall("<td.*?>(.*?)</td>", row) for row in table.split("<tr>")[2:]]
    return [[re.sub("<.*?>", "", cell) for cell in row] for row in rows]


def test_tables_show_names_as_text_and_count_all_steps():
    env = CounterEnv(length=4)
    env.feature_names, env.action_masks = ["<i>episode", "$step_$"], lambda: [env.time > 0, True, True]
    model = make_model(env=env)
    model.q_net.forward = lambda states: 1e6 * states[:, 1:] + th.tensor([6.0, 3.0, 0.0])
    explain(model, "out", env=env, action_names=["<u>", "b", "c"], **QUICK | {"n_episodes": 2})
    assert read_rows("Action frequencies") == [
        ["&lt;u&gt;", "75.0%", "75.0%"],
        ["b", "25.0%", "100.0%"],
        ["c", "0.0%", "100.0%"],
    ]
    # The steps are 0 to 3, whose mean distance from the lower median is 1.
    assert [row[:2] for row in read_rows("Feature attribution")] == [
        ["$step_$", "1,000,000"],
        ["&lt;i&gt;episode", "0"],
    ]


def test_video_steps_changes_only_video(monkeypatch):
    contexts, model = [], make_model()
    monkeypatch.setattr(pages, "write_page", lambda path, template, **context: contexts.append(context))
    for video_steps in (2, 1000):
        report = explain(model, "out", n_episodes=17, video_steps=video_steps, progress=False)
    short, full = contexts
    assert (short["features"]["rows"], short["actions"]) == (full["features"]["rows"], full["actions"])
    assert len(short["value_plots"].axes[0].lines[0].get_ydata()) == report.first_episode_length
    # The first env runs two of the 17 episodes.
    assert count_video_frames("out/agent.mp4") == report.first_episode_length > 2


def test_load_best_opens_best_model():
    run_zoo_train("CartPole-v1", "-n", 40, "--eval-freq", 24, "--eval-episodes", 1)
    directory = Path("logs/dueling_ddqn/CartPole-v1_1")
    explain(directory, "out", load_best=True, **QUICK)
    assert "after 24 agent steps · CartPole-v1_1, best model" in Path("out/report.html").read_text()
    (directory / "best_model.zip").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no best_model\.zip"):
        explain(directory, "out", load_best=True)


def test_model_without_dueling_head_gets_one_frame_per_step():
    model = make_model(policy_kwargs={"dueling": False})
    report = explain(model, "out", "CartPole-v1", n_episodes=1, progress=False)
    assert ">Double DQN after" in Path("out/report.html").read_text()
    assert count_video_frames("out/agent.mp4") == report.scores.item()


@pytest.mark.parametrize(("bin_count", "expected"), [(0, "loss: huber"), (11, "loss: HL-Gauss")])
def test_page_names_loss_that_head_is_trained_with(bin_count, expected):
    explain(make_model(policy_kwargs={"histogram_bins": bin_count}), "out", "CartPole-v1", **QUICK)
    assert f"<code>{expected}</code>" in Path("out/report.html").read_text()


def test_log_file_gets_only_first_and_last_state_of_progress_bar(capsys):
    for _ in create_progress_bar(True, range(3), desc="Video"):
        time.sleep(0.3)
    assert re.findall(r"(\d)/3", capsys.readouterr().err) == ["0", "3"]


def test_env_registered_by_zoo_hides_velocities():
    run_zoo_train("CartPoleNoVel-v1", "-n", 8)
    observations = open_run("logs/dueling_ddqn/CartPoleNoVel-v1_1").make_env(seed=0, render=True).reset()
    assert (observations[0] != 0).tolist() == [True, False, True, False]


@pytest.mark.parametrize("form", ["--env {module}:{id}", "--env {id} --gym-packages {module}"])
def test_env_from_module_in_working_directory_gets_env_kwargs(form):
    module, env_id = f"counter_{len(form)}", f"Counter{len(form)}-v0"
    Path(f"{module}.py").write_text(f"import gymnasium; gymnasium.register({env_id!r}, 'helpers:CounterEnv')")

    make_model(env=CounterEnv()).save("model")
    options = [*form.format(module=module, id=env_id).split(), "--env-kwargs", "length:4", "--episodes", "1"]
    main(["explain", "model.zip", "--output", "out", *options])
    assert f"<b>{1 + 2 + 3 + 4:.1f}</b>" in Path("out/report.html").read_text()


def test_env_of_saved_model_is_normalized_with_frozen_statistics():
    training_env = VecNormalize(make_vec_env("CartPole-v1"))
    make_model(env=training_env).learn(40).save("model")
    env = open_run("model.zip", "CartPole-v1").make_env(seed=3)
    expected = training_env.normalize_obs(make_vec_env("CartPole-v1", seed=3).reset())
    np.testing.assert_allclose(env.reset(), expected)


def test_saliency_matches_finite_differences():
    model = make_model("image", policy_kwargs={"centre_images": False})
    image = np.random.default_rng(0).uniform(0, 255, (1, 4, 36, 36)).astype(np.float32)
    perturbed = image.repeat(4, axis=0)
    perturbed[range(4), range(4), 17, 18] += 2
    before, after = model.predict_values(image), model.predict_values(perturbed)
    differences = (after.value - before.value, after.advantage.max(1) - before.advantage.max(1))
    for saliency_map, difference in zip(saliency(model, image), differences, strict=True):
        assert saliency_map[0, 17, 18] == pytest.approx(np.abs(difference).sum() / 2, rel=0.05)


def test_explain_and_saliency_on_other_device_match_cpu(device, monkeypatch):
    monkeypatch.setitem(gym.registry, "Sprite-v0", gym.envs.registration.EnvSpec("Sprite-v0", SpriteEnv))
    cpu_model = make_model("image", env=SpriteEnv()).learn(40)
    model = DuelingDoubleDQN("CnnPolicy", SpriteEnv(), buffer_size=400, device=device)
    model.policy.load_state_dict(cpu_model.policy.state_dict())
    report, expected = (explain(source, "out", "Sprite-v0", **QUICK) for source in (model, cpu_model))
    np.testing.assert_allclose(report.predicted, expected.predicted, atol=1e-4)
    images = np.random.default_rng(0).integers(256, size=(2, 1, 36, 36), dtype=np.uint8)
    np.testing.assert_allclose(saliency(model, images), saliency(cpu_model, images), atol=1e-6)


def test_human_normalization():
    assert normalize_by_human("ALE/Pong-v5", np.array([-20.7, 14.6])).tolist() == [0, 1]
    assert normalize_by_human("CartPole-v1", np.zeros(1)) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain nowhere", "nowhere does not exist"),
        ("explain .", "not a zoo run directory"),
        ("explain model.zip --load-best", "requires a zoo run directory"),
        ("explain model.zip --action-names left", "action_names must have 2 names, for action 0, action 1; got 1"),
        ("explain model.zip --feature-names x", r"feature_names must have 4 names, for obs\[0\]"),
        ("explain model.zip --env Acrobot-v1", "was trained on .* Training had env_id='CartPole-v1'"),
        ("explain model.zip --env Nothing-v1", "Nothing"),
        ("explain model.zip --env CartPole-v1 --env-kwargs size:3", "cannot be created with env_kwargs"),
        ("explain model.zip --env CartPole-v1 --episodes 0", "n_episodes"),
        ("export notes.txt", "notes.txt"),
    ],
)
def test_invalid_argument_gives_one_line_and_no_output(arguments, message):
    make_model().save("model")
    Path("notes.txt").write_text("text")
    with pytest.raises(SystemExit, match=f"^sb3-dueling: .*{message}.*$"):
        main([*arguments.split(), "--output", "out"])
    assert not list(Path().glob("out*"))


def test_sb3_dqn_zip_gets_scores_of_that_dqn():
    model = make_model(algorithm=DQN).learn(40)
    model.save("dqn")
    report = explain("dqn.zip", "out", "CartPole-v1", seed=3, **QUICK)
    expected, _ = evaluate_policy(model, make_vec_env("CartPole-v1", seed=3), 1, return_episode_rewards=True)
    assert report.scores.tolist() == expected
    assert "SB3&#39;s DQN after 40 agent steps" in Path("out/report.html").read_text()


def test_zip_of_other_algorithm_is_rejected():
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save("ppo")
    with pytest.raises(ValueError, match=r"ppo\.zip was not saved by DQN"):
        explain("ppo.zip", "out", "CartPole-v1")
