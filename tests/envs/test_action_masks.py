from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import MaskedEnv, make_model
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.replay.adapters import adapt_buffer

SOURCES = ["method", "info", "observation"]
STATES = np.eye(4, dtype=np.float32)


def make_masked_model(env, **settings):
    kind = "dict" if isinstance(env.observation_space, gym.spaces.Dict) else "vector"
    return make_model(kind, env=env, **{"exploration_final_eps": 0.5, "exploration_repeat": 5} | settings)


def count_illegal_actions(model):
    return sum(model.env.get_attr("illegal_action_count"))


@pytest.mark.parametrize(
    "wrap", [lambda env: env, VecNormalize, partial(VecFrameStack, n_stack=2)], ids=["plain", "norm", "stack"]
)
@pytest.mark.parametrize("source", SOURCES)
def test_training_and_resuming_take_no_illegal_action(source, wrap):
    def make_env():
        env = make_vec_env(partial(MaskedEnv, source), 3)
        if source == "observation":
            env.observation_space["action_mask"] = gym.spaces.Box(0, 1, (4,), np.int8)
        return wrap(env)

    model = make_masked_model(make_env(), n_steps=3, prioritized_replay=True).learn(120)
    model.learn(30, reset_num_timesteps=False).save_checkpoint("run")
    loaded = DuelingDoubleDQN.load("run", make_env()).learn(120)
    assert (count_illegal_actions(model), count_illegal_actions(loaded)) == (0, 0)


def test_subprocess_envs_take_no_illegal_action():
    env = make_vec_env(
        partial(MaskedEnv, "info"), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    assert count_illegal_actions(make_masked_model(env).learn(100)) == 0
    env.close()


def test_masks_can_be_disabled():
    model = make_masked_model(MaskedEnv(), use_action_masks=False).learn(100)
    assert count_illegal_actions(model) > 0
    assert not model.trained_with_masks


def test_buffer_without_mask_support_warns():
    with pytest.warns(UserWarning, match="ReplayBuffer cannot store action masks"):
        make_masked_model(MaskedEnv(), replay_buffer_class=ReplayBuffer).learn(40)


@pytest.mark.parametrize("source", ["info", "observation"])
def test_stored_masks_belong_to_their_observations(source):
    model = make_masked_model(make_vec_env(partial(MaskedEnv, source), 2), n_steps=3).learn(100)
    batch = adapt_buffer(model.replay_buffer).sample(500, None, 0.9, 3, 1)
    for observations, masks in (
        (batch.observations, batch.action_masks),
        (batch.next_observations, batch.next_action_masks),
    ):
        np.testing.assert_array_equal(masks, (observations["state"] if source == "observation" else observations) == 0)


@pytest.mark.parametrize("source", ["method", "info"])
def test_agent_learns_legal_optimum_and_needs_no_mask_to_act(source):
    model = make_masked_model(MaskedEnv(source), gamma=0.5, learning_rate=3e-3, batch_size=32).learn(1500)
    # Each step earns 1 at best, so the optimal value is 1 / (1 - 0.5).
    np.testing.assert_allclose(model.predict_values(STATES).q.max(1), 2, atol=0.1)
    assert evaluate_policy(model, Monitor(MaskedEnv(None)), 10)[0] == 5


def test_sb3_contrib_wrapper_evaluation_and_callback_work():
    training_env, evaluation_env = (Monitor(ActionMasker(MaskedEnv(None), MaskedEnv.get_mask)) for _ in range(2))
    callback = MaskableEvalCallback(evaluation_env, eval_freq=20, deterministic=False)
    model = make_masked_model(training_env).learn(40, callback)
    assert len(evaluate_with_masks(model, evaluation_env, 20, return_episode_rewards=True)[0]) == 20
    assert [env.unwrapped.illegal_action_count for env in (training_env, evaluation_env)] == [0, 0]


@pytest.mark.parametrize("deterministic", [True, False])
def test_predict_returns_only_legal_action(deterministic):
    model = make_masked_model(MaskedEnv(), evaluation_eps=0.5)
    for _ in range(8):
        assert model.predict(STATES, deterministic=deterministic, action_masks=np.eye(4))[0].tolist() == [2, 3, 4, 5]
        assert model.predict(STATES[0], deterministic=deterministic, action_masks=[0, 0, 1, 0])[0].tolist() == 4


def test_predict_reads_mask_from_observation():
    model = make_masked_model(MaskedEnv("observation")).learn(40)
    assert model.predict({"state": STATES, "action_mask": np.eye(4, dtype=np.int8)})[0].tolist() == [2, 3, 4, 5]


INVALID_MASKS = [([1, 1, 1], "have shape"), ([0, 0, 0, 0], "no legal action"), ([0, -np.inf, 0, 0], "only 0 and 1")]


@pytest.mark.parametrize(("mask", "message"), INVALID_MASKS)
def test_invalid_mask_raises_in_learn_and_predict(mask, message):
    model = make_masked_model(ActionMasker(MaskedEnv(None), lambda env: [1, 1, 1, 1] if env.time < 3 else mask))
    with pytest.raises(ValueError, match=message):
        model.learn(10)
    with pytest.raises(ValueError, match=message):
        model.predict(STATES[0], action_masks=mask)
    assert model.replay_buffer.size() == 2


def test_terminal_state_may_have_no_legal_action():
    class TerminatingEnv(gym.Wrapper):
        def step(self, action):
            observation, reward, _, is_last_step, info = self.env.step(action)
            return observation, reward, is_last_step, False, {"action_mask": info["action_mask"] * (not is_last_step)}

    assert make_masked_model(TerminatingEnv(MaskedEnv("info"))).learn(60)._n_updates == 10


def test_mask_attribute_is_used_like_method():
    class AttributeEnv(MaskedEnv):
        action_masks = property(MaskedEnv.get_mask)

    assert count_illegal_actions(make_masked_model(AttributeEnv(None)).learn(100)) == 0


def test_reset_between_calls_leaves_no_stale_mask():
    model = make_masked_model(MaskedEnv(), exploration_final_eps=1, train_freq=1).learn(1)
    for _ in range(40):
        model.get_env().reset()
        model.learn(1, reset_num_timesteps=False)
    assert count_illegal_actions(model) == 0


def test_overridden_selection_holds_where_it_is_legal():
    model = make_masked_model(MaskedEnv())
    model.policy._predict = lambda observations, deterministic: th.full((len(observations),), 5)
    masks = [[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0]]
    assert model.predict(STATES, deterministic=True, action_masks=masks)[0].tolist() == [5, 2, 5, 4]


def test_predict_reads_mask_that_vec_normalize_leaves_unchanged():
    env = VecNormalize(make_vec_env(partial(MaskedEnv, "observation")), norm_obs_keys=["state"])
    model = make_masked_model(env).learn(40)
    assert model.predict({"state": STATES, "action_mask": np.eye(4, dtype=np.int8)})[0].tolist() == [2, 3, 4, 5]


def test_disabling_masks_on_load_ignores_stored_masks():
    make_masked_model(MaskedEnv()).learn(40).save_checkpoint("run")
    losses = []
    for use_action_masks in (True, False):
        model = DuelingDoubleDQN.load("run", MaskedEnv(), use_action_masks=use_action_masks, gradient_steps=0).learn(0)
        model.train(1, 64)
        losses.append(model.logger.name_to_value["train/loss"])
    assert losses[1] < losses[0]
