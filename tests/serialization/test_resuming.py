import errno
import json
import signal
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from helpers import OBSERVATION_KINDS, StepCallback, make_model
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import DuelingDoubleDQN, RollingCheckpoint


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_save_and_load_preserve_q_values(kind):
    model = make_model(kind, precision="bf16").learn(28)
    model.save("model")
    loaded = DuelingDoubleDQN.load("model", device="cpu")
    assert {parameter.dtype for parameter in loaded.policy.parameters()} == {th.float32}
    np.testing.assert_equal(loaded.predict_values(model._last_obs), model.predict_values(model._last_obs))


def test_resume_restores_schedules():
    def create_model():
        return make_model(exploration_fraction=0.8, learning_rate=LinearSchedule(1e-3, 0, 1))

    def record_schedules(model, *args):
        steps = []

        def record_step(model):
            is_target_current = th.equal(model.q_net.q_net[0].weight, model.q_net_target.q_net[0].weight)
            learning_rate = model.policy.optimizer.param_groups[0]["lr"]
            steps.append(
                (model.num_timesteps, model.exploration_rate, learning_rate, model._n_updates, is_target_current)
            )

        model.learn(*args, callback=StepCallback(record_step))
        return steps

    expected = record_schedules(create_model(), 200)
    interrupt = StepCallback(lambda model: signal.raise_signal(signal.SIGINT) if model.num_timesteps == 86 else None)
    with pytest.raises(KeyboardInterrupt):
        create_model().learn(200, [interrupt, RollingCheckpoint("run")])
    loaded = DuelingDoubleDQN.load("run/checkpoint", "CartPole-v1")
    assert record_schedules(loaded) == expected[88:]
    assert (next(iter(loaded.policy.optimizer.state.values()))["step"], loaded.replay_buffer.size()) == (45, 200)


def test_matching_buffer_beside_model_is_restored_with_new_settings():
    model = make_model(n_steps=2).learn(100)
    model.save("model")
    model.save_replay_buffer("replay_buffer")
    loaded = DuelingDoubleDQN.load("model", "CartPole-v1", gamma=0.9, n_steps=5).learn(4)
    assert loaded.replay_buffer.size() == 104
    assert loaded.replay_buffer.sample(64).discounts.min() == pytest.approx(0.9**5)


@pytest.mark.parametrize("buffer_class", [None, ReplayBuffer])
def test_buffer_set_to_none_is_loaded_or_recreated(buffer_class):
    model = make_model(replay_buffer_class=buffer_class).learn(40)
    model.save_replay_buffer("buffer")
    model.replay_buffer = None
    model.load_replay_buffer("buffer")
    assert model.replay_buffer.size() == 40
    model.replay_buffer = None
    assert model.learn(20).replay_buffer.size() == 20


def load_with_set_env(env):
    model = DuelingDoubleDQN.load("run")
    model.save("run")
    model.set_env(env)
    return model


@pytest.mark.parametrize(
    "load", [lambda env: DuelingDoubleDQN.load("run", env), load_with_set_env], ids=["load", "set_env"]
)
@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env], ids=["new VecNormalize", "no VecNormalize"])
def test_vec_normalize_statistics_are_restored_before_evaluation(wrap, load):
    model = make_model(env=VecNormalize(make_vec_env("CartPole-v1"), clip_obs=5)).learn(400)
    model.save_checkpoint("run")
    loaded = load(wrap(make_vec_env("CartPole-v1")))
    np.testing.assert_array_equal(loaded.get_vec_normalize_env().obs_rms.mean, model.env.obs_rms.mean)
    evaluate_policy(loaded, loaded.get_env(), 1)
    assert loaded.learn(4).get_vec_normalize_env().obs_rms.count > 405


def test_normalization_can_be_dropped_explicitly():
    make_model(env=VecNormalize(make_vec_env("CartPole-v1"))).learn(40).save("model")
    assert DuelingDoubleDQN.load("model", "CartPole-v1", normalization=None).get_vec_normalize_env() is None


def test_loading_to_predict_allocates_no_buffer():
    make_model(prioritized_replay=True).learn(40).save_checkpoint("run")
    tracemalloc.start()
    DuelingDoubleDQN.load("run", "CartPole-v1", buffer_size=10**12).predict(np.zeros(4, np.float32))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e6


@pytest.mark.parametrize("method", ["save", "save_replay_buffer", "save_checkpoint"])
def test_failed_save_preserves_previous_file(method, monkeypatch):
    save = getattr(make_model().learn(40), method)
    save("file.zip")
    expected = Path("file.zip").read_bytes()

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save("file.zip")
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {"file.zip": expected}


def test_load_error_names_file_and_cause():
    make_model().save("model")
    Path("truncated.zip").write_bytes(Path("model.zip").read_bytes()[:5000])
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save("ppo")
    make_model(algorithm=DQN).save("dqn")
    with zipfile.ZipFile("future.zip", "w") as archive:
        archive.writestr("data", json.dumps({"sb3_dueling_format": 99}))
    causes = {"truncated": "truncated", "ppo": "another algorithm", "dqn": "from_dqn", "future": "upgrade"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}.zip.*{cause}"):
            DuelingDoubleDQN.load(name)
    with pytest.raises(ValueError, match=r"ppo\.zip was not saved by DQN"):
        DuelingDoubleDQN.from_dqn("ppo")


def test_load_rejects_unknown_option():
    make_model().save("model")
    with pytest.raises(TypeError, match="gama"):
        DuelingDoubleDQN.load("model", gama=0.5)


def test_set_parameters_rejects_corrupt_file():
    model = make_model()
    model.save("model")
    content = bytearray(Path("model.zip").read_bytes())
    content[content.index(model.q_net.q_net[2].weight.detach().numpy().tobytes())] ^= 1
    Path("model.zip").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.zip.*corrupt"):
        model.set_parameters("model")


@pytest.mark.parametrize("buffer_class", [None, ReplayBuffer])
def test_buffer_saved_with_include_is_kept(buffer_class):
    make_model(replay_buffer_class=buffer_class).learn(40).save("model", include=["replay_buffer"])
    assert DuelingDoubleDQN.load("model", "CartPole-v1").learn(4).replay_buffer.size() == 44
