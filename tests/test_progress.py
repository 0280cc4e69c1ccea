import numpy as np
import pytest
from helpers import StepCallback, make_model, prefer_action
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.replay.adapters import CompactReplayAdapter


def record_update_counts(model, *args):
    counts = {}
    model.learn(*args, callback=StepCallback(lambda model: counts.update({model.num_timesteps: model._n_updates})))
    return counts


@pytest.mark.parametrize("n_envs", [1, 3, 8, 20])
def test_train_freq_in_transitions_is_independent_of_n_envs(n_envs):
    model = make_model(n_envs=n_envs, train_freq=(8, "transition"), learning_starts=0, target_update_interval=100)
    assert model.learn(240)._n_updates == 30


def test_importance_exponent_anneals_to_one(monkeypatch):
    betas, sample = [], CompactReplayAdapter.sample
    monkeypatch.setattr(CompactReplayAdapter, "sample", lambda *args: betas.append(args[-1]) or sample(*args))
    make_model(prioritized_replay=True, learning_starts=0).learn(16)
    assert betas == pytest.approx([0.55, 0.7, 0.85, 1.0])


def test_n_steps_anneals_geometrically():
    model, lengths = make_model(initial_n_steps=16, n_steps=1, learning_starts=0), []
    model.learn(16, StepCallback(lambda model: lengths.append(model.replay_buffer.n_steps)))
    assert ([*lengths[4::4], model.replay_buffer.n_steps], model.n_steps) == ([8, 4, 2, 1], 1)


def test_horizon_anneals_geometrically_to_that_of_gamma():
    model, gammas = make_model(initial_gamma=0.2, gamma=0.95, learning_starts=0), []
    model.learn(16, StepCallback(lambda model: gammas.append(model.replay_buffer.gamma)))
    assert [*gammas[4::4], model.replay_buffer.gamma] == pytest.approx([0.6, 0.8, 0.9, 0.95])
    assert (model.gamma, model.current_gamma) == pytest.approx((0.95, 0.95))


def test_horizon_steps_count_across_calls_of_any_length():
    settings = {"initial_gamma": 0.2, "gamma": 0.95, "initial_n_steps": 16, "n_steps": 1, "horizon_steps": 32}
    model = make_model(**settings, learning_starts=0)
    buffer = model.replay_buffer
    for step_count, expected in ((8, (0.6, 8)), (16, (0.9, 2)), (40, (0.95, 1))):
        model.learn(step_count)
        assert (buffer.gamma, buffer.n_steps) == pytest.approx(expected)


def test_stopped_run_keeps_its_discount_when_loaded():
    model = make_model(initial_gamma=0.2, gamma=0.95)
    model.learn(16, StepCallback(lambda model: model.num_timesteps < 8)).save("model")
    assert DuelingDoubleDQN.load("model").current_gamma == pytest.approx(0.8)


@pytest.mark.parametrize(("initial_gamma", "gamma"), [(1, 0.9), (0.9, 1)])
def test_infinite_horizon_cannot_be_annealed(initial_gamma, gamma):
    with pytest.raises(ValueError, match="must be below 1"):
        make_model(initial_gamma=initial_gamma, gamma=gamma)


@pytest.mark.parametrize("saved_buffer", ["none", "other timestep", "other n_envs"])
def test_loaded_policy_refills_buffer_before_updates(saved_buffer, capsys):
    model = make_model(exploration_final_eps=0).learn(100)
    prefer_action(model, 1)
    model.save("model")
    if saved_buffer != "none":
        (model.learn(4) if saved_buffer == "other timestep" else model).save_replay_buffer("replay_buffer")
    loaded = DuelingDoubleDQN.load("model", make_vec_env("CartPole-v1", 1 + (saved_buffer == "other n_envs")))
    counts = record_update_counts(loaded, 400)
    assert counts[200] == 20 < counts[220]
    assert np.all(loaded.replay_buffer.actions[:50])
    assert "collects 100 steps before any update" in capsys.readouterr().out


@pytest.mark.parametrize("timesteps", [4, 40, 100])
def test_every_short_resumed_call_trains(timesteps):
    model = make_model(learning_starts=100).learn(120)
    for _ in range(2):
        update_count = model._n_updates
        model.save("model")
        model = DuelingDoubleDQN.load("model", "CartPole-v1").learn(timesteps)
        assert model._n_updates > update_count


def test_interrupted_refill_resumes():
    make_model().learn(100).save("model")
    model = DuelingDoubleDQN.load("model", "CartPole-v1")
    model.learn(400, StepCallback(lambda model: model.num_timesteps < 120)).save_checkpoint("run")
    counts = record_update_counts(DuelingDoubleDQN.load("run", "CartPole-v1"))
    assert counts[200] == 20 < counts[220]
