import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import OBSERVATION_KINDS, PONG, CounterEnv, make_model, run_zoo_script, run_zoo_train
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from sb3_dueling import DuelingDoubleDQN, make_atari
from sb3_dueling.analysis import export_onnx
from sb3_dueling.cli import main
from sb3_dueling.trees import map_leaves


def run_onnx(inputs):
    return onnxruntime.InferenceSession("agent.onnx").run(["q", "action"], inputs)


def make_normalized_env():
    return VecNormalize(make_vec_env(lambda: CounterEnv(action_space=spaces.Discrete(3, start=5))), clip_obs=1)


@pytest.mark.parametrize(
    ("kind", "make_env", "bin_count"),
    [
        ("image", lambda: make_atari(PONG), 0),
        ("image", lambda: make_atari(PONG), 9),
        ("dict", OBSERVATION_KINDS["dict"][1], 0),
        ("vector", make_normalized_env, 0),
    ],
)
def test_onnx_runtime_matches_model_on_raw_observations(kind, make_env, bin_count):
    env = make_env()
    options = {"blank_rows": 12 * (kind == "image"), "standardise": kind == "dict", "histogram_bins": bin_count}
    model = make_model(kind, env=env, policy_kwargs=options).learn(40)
    model.save("model")
    main(["export", "model.zip", "--output", "agent.onnx"])

    normalizer = model.get_vec_normalize_env()
    raw_env = env.venv if isinstance(env, VecNormalize | VecTransposeImage) else env
    history = [raw_env.step([model.action_space.sample()])[0] for _ in range(32)]
    for row_count in (1, 32):
        observations = map_leaves(lambda *rows: np.concatenate(rows), *history[:row_count])
        inputs = {f"obs.{key}": leaf for key, leaf in observations.items()} if kind == "dict" else {"obs": observations}
        q_values, actions = run_onnx(inputs)
        observations = normalizer.normalize_obs(observations) if normalizer else observations
        np.testing.assert_allclose(q_values, model.predict_values(observations).q, rtol=1e-4, atol=1e-5)
        assert actions.tolist() == model.predict(observations, deterministic=True)[0].tolist()


def test_model_on_other_device_is_exported_and_stays_there(device):
    cpu_model = make_model().learn(40)
    model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", device=device)
    model.policy.load_state_dict(cpu_model.policy.state_dict())
    export_onnx(model, "agent.onnx")
    observations = np.random.default_rng(0).normal(0, 0.1, (8, 4)).astype(np.float32)
    np.testing.assert_allclose(run_onnx({"obs": observations})[0], cpu_model.predict_values(observations).q, atol=1e-5)
    assert {parameter.device.type for parameter in model.q_net.parameters()} == {device}


def test_model_trained_with_masks_gets_action_mask_input():
    env = CounterEnv(action_space=spaces.Discrete(3, start=5))
    env.action_masks = lambda: [True, True, False]
    inputs = export_onnx(make_model(env=env).learn(8), "agent.onnx")
    assert inputs == {"obs": "float32[batch, 2]", "action_mask": "bool[batch, 3]"}
    q_values, actions = run_onnx({"obs": np.ones((3, 2), np.float32), "action_mask": np.eye(3, dtype=bool)})
    assert actions.tolist() == [5, 6, 7]
    assert np.isfinite(q_values).all()


def test_mask_in_observation_restricts_action_before_normalization():
    space = spaces.Dict(action_mask=spaces.Box(0, 1, (3,), np.int8))
    env = gym.wrappers.TransformObservation(CounterEnv(), lambda _: {"action_mask": np.int8([1, 1, 0])}, space)
    model = make_model("dict", env=VecNormalize(make_vec_env(lambda: env))).learn(8)
    assert export_onnx(model, "agent.onnx") == {"obs.action_mask": "int8[batch, 3]"}
    assert run_onnx({"obs.action_mask": np.eye(3, dtype=np.int8)})[1].tolist() == [0, 1, 2]


def test_onnx_metadata_describes_env():
    env = VecFrameStack(make_vec_env("CartPole-v1", env_kwargs={"sutton_barto_reward": True}), 2)
    export_onnx(make_model(env=env), "agent.onnx")
    metadata = onnxruntime.InferenceSession("agent.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["env_description"]) == {
        "env_id": "CartPole-v1",
        "env_kwargs": {"sutton_barto_reward": True},
        "frame_stack": 2,
        "atari_preprocessing": None,
        "wrappers": [],
    }


def test_zip_export_is_smaller_and_gets_env_of_run_directory():
    run_zoo_train("CartPole-v1", "-n", 40, "-params", "learning_starts:20")
    path = Path("logs/dueling_ddqn/CartPole-v1_1/CartPole-v1.zip")
    model = DuelingDoubleDQN.load(path)
    model.save(path, exclude=["env_description"])
    main(["export", str(path.parent), "--output", "agent.zip"])
    exported = DuelingDoubleDQN.load("agent.zip")
    assert exported.env_description["env_id"] == "CartPole-v1"
    np.testing.assert_array_equal(exported.predict_values(np.ones(4)).q, model.predict_values(np.ones(4)).q)
    assert Path("agent.zip").stat().st_size < path.stat().st_size / 2
    with pytest.raises(SystemExit, match="is the model to export"):
        main(["export", str(path.parent), "--output", str(path)])


def test_zoo_dqn_is_exported_with_its_normalization():
    options = ["-n", 100, "--eval-freq", -1, "-params", "normalize:True"]
    run_zoo_script("train", "--algo", "dqn", "--env", "CartPole-v1", *options)
    directory = "logs/dqn/CartPole-v1_1"
    export_onnx(f"{directory}/CartPole-v1.zip", "agent.onnx")
    model = DQN.load(f"{directory}/CartPole-v1.zip", device="cpu")
    normalizer = VecNormalize.load(f"{directory}/CartPole-v1/vecnormalize.pkl", make_vec_env("CartPole-v1"))
    observations = np.random.default_rng(0).normal(0, 0.1, (8, 4)).astype(np.float32)
    expected = model.q_net(model.policy.obs_to_tensor(normalizer.normalize_obs(observations))[0]).detach()
    np.testing.assert_allclose(run_onnx({"obs": observations})[0], expected, atol=1e-5)
