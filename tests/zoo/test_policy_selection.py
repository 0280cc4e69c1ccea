import gymnasium as gym
import pytest
from helpers import PONG, SpriteEnv, run_zoo_train

from sb3_dueling import CnnPolicy, DuelingDoubleDQN, ImpalaPolicy, MlpPolicy


@pytest.mark.parametrize(("arguments", "expected"), [((), CnnPolicy), (("-params", "policy:'MlpPolicy'"), MlpPolicy)])
def test_default_recipe_uses_cnn_policy_for_images_unless_overridden(arguments, expected, monkeypatch):
    monkeypatch.setitem(gym.registry, "Sprite-v0", gym.envs.registration.EnvSpec("Sprite-v0", SpriteEnv))
    run_zoo_train("Sprite-v0", "-n", 4, *arguments)
    assert DuelingDoubleDQN.load("logs/dueling_ddqn/Sprite-v0_1/Sprite-v0").policy_class is expected


def test_gpu_recipe_uses_impala_policy():
    run_zoo_train(PONG, "-n", 2, "-conf", "gpu", "-params", "n_envs:2")
    assert DuelingDoubleDQN.load(f"logs/dueling_ddqn/{PONG}_1/{PONG}").policy_class is ImpalaPolicy
