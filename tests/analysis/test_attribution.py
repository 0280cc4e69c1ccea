import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import OBSERVATION_KINDS, make_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dueling.analysis import explain
from sb3_dueling.analysis.attribution import Feature, Steps, attribute_features, compute_baseline, list_features
from sb3_dueling.analysis.names import get_feature_names


def test_linear_network_gets_weight_times_distance_from_median():
    model = make_model(env=make_vec_env("MountainCar-v0"))
    model.q_net.forward = lambda states: states @ th.tensor([[1.0, 3.0, 8.0], [10.0, 10.0, 10.0]])
    observations = np.float32([[0, 5], [1, 7], [3, 4]])
    q_values = model.predict_values(observations).q
    q_values[2, 2] = -np.inf
    features = list_features(model.observation_space)
    baselines = [compute_baseline(feature, observations) for feature in features]
    value, advantage = attribute_features(
        model, Steps(observations, q_values, np.array([2, 0, 1])), features, baselines
    )
    # The first feature's mean weight is 4, or 2 without the illegal action. The second moves all actions alike.
    assert value.tolist() == [[4 * -1, 0], [0, 10 * 2], [2 * 2, 10 * -1]]
    assert advantage.tolist() == [[(8 - 4) * -1, 0], [0, 0], [(3 - 2) * 2, 0]]


def test_features_of_dict_observation():
    image = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), grid=spaces.Box(0, 1, (2, 1)), image=image)
    space["kind"] = spaces.Discrete(3)
    assert list_features(space) == [
        Feature("grid[0, 0]", "grid", 0),
        Feature("grid[1, 0]", "grid", 1),
        Feature("image", "image", None),
        Feature("kind", "kind", 0, is_categorical=True),
    ]
    assert list_features(image) == []


def test_baseline_of_category_is_its_mode():
    (feature,) = list_features(spaces.Discrete(9))
    assert compute_baseline(feature, np.array([0, 0, 3, 5, 8])) == 0


def test_names_of_one_frame_cover_frame_stack():
    env = VecFrameStack(make_vec_env("MountainCar-v0"), 2)
    assert get_feature_names(env, None, ["x", "v"], ["obs"] * 4) == ["x (t−1)", "v (t−1)", "x", "v"]


@pytest.mark.parametrize(
    ("kind", "make_env", "expected"),
    [("dict", OBSERVATION_KINDS["dict"][1], "vector[1]"), ("vector", lambda: make_vec_env("FrozenLake-v1"), "obs")],
)
def test_explain_attributes_discrete_and_dict_observations(kind, make_env, expected, tmp_path):
    explain(make_model(kind, env=make_env()), "out", n_episodes=2, video_steps=2, progress=False, env=make_env())
    assert f'<td class="name">{expected}</td>' in (tmp_path / "out/report.html").read_text()
