import copy

import numpy as np
import pytest
from helpers import PONG
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dueling import make_atari
from sb3_dueling.envs import inspection
from sb3_dueling.envs.preparation import prepare_env

BREAKOUT = "BreakoutNoFrameskip-v4"
NOOP, FIRE = 0, 1


class FirePolicy:
    def predict(self, observations, **_):
        return np.full(len(observations), FIRE), None


@pytest.fixture(scope="module")
def pong():
    return make_atari(PONG, 2, seed=0, batched=True)


def make_reference(env_id, **wrapper_kwargs):
    return VecFrameStack(make_atari_env(env_id, seed=0, wrapper_kwargs={"noop_max": 0} | wrapper_kwargs), 4)


@pytest.mark.parametrize(
    ("env_id", "wrapper_kwargs", "life_start_count", "game_start_count"),
    [(BREAKOUT, {}, 3, 2), ("MsPacmanNoFrameskip-v4", {"clip_reward": False, "frame_skip": 8}, 1, 0)],
)
def test_trajectory_matches_sb3_wrappers(env_id, wrapper_kwargs, life_start_count, game_start_count):
    """Given the same actions after each start sequence, the second emulator follows the reference through two games."""
    env = make_atari(env_id, 2, seed=0, batched=True, wrapper_kwargs={"noop_max": 0} | wrapper_kwargs)
    reference, rng = make_reference(env_id, **wrapper_kwargs), np.random.default_rng(0)
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    np.testing.assert_array_equal(env.reset()[1], reference.reset()[0])
    game_count = 0
    while game_count < 2:
        actions = rng.integers(env.action_space.n, size=2)
        observations, rewards, dones, (_, info) = env.step(actions)
        (expected,), (expected_reward,), (expected_done,), (expected_info,) = reference.step(actions[1:])
        assert (rewards[1], dones[1]) == (expected_reward, expected_done)
        assert {key: info[key] for key in ("lives", "episode_frame_number", "TimeLimit.truncated")}.items() <= (
            expected_info.items()
        )
        assert ("episode" in info) == ("episode" in expected_info)
        if "episode" in info:
            game_count += 1
            assert info["episode"] | {"t": 0} == expected_info["episode"] | {"t": 0}
        elif expected_done:
            np.testing.assert_array_equal(info["terminal_observation"], expected_info["terminal_observation"])
        if expected_done:
            for _ in range(game_start_count if "episode" in info else life_start_count):
                observations = env.step(rng.integers(env.action_space.n, size=2))[0]
        np.testing.assert_array_equal(observations[1, ..., -1], expected[..., -1])


def test_stacks_match_vec_frame_stack():
    kwargs = {"n_envs": 2, "seed": 5, "batched": True, "env_kwargs": {"max_episode_steps": 170}}
    env, reference = make_atari(BREAKOUT, **kwargs), VecFrameStack(make_atari(BREAKOUT, frame_stack=1, **kwargs), 4)
    np.testing.assert_array_equal(env.reset(), reference.reset())
    actions = np.random.default_rng(1).integers(4, size=(350, 2))
    # All steps are kept until the end, which also shows that a later step overwrites no earlier observation.
    steps, expected = ([each.step(action) for action in actions] for each in (env, reference))
    endings = set()
    for (*arrays, infos), (*expected_arrays, expected_infos) in zip(steps, expected, strict=True):
        np.testing.assert_equal(arrays, expected_arrays)
        for info, expected_info in zip(infos, expected_infos, strict=True):
            np.testing.assert_equal(info.get("terminal_observation"), expected_info.get("terminal_observation"))
            endings.add(("terminal_observation" in info, "episode" in info, info["TimeLimit.truncated"]))
    assert endings == {(False, False, False), (True, False, False), (True, True, False), (True, True, True)}


def test_frame_limit_truncates_with_true_terminal_observation():
    wrapper_kwargs = {"noop_max": 0, "terminal_on_life_loss": False}
    env_kwargs = {"max_num_frames_per_episode": 168}
    env = make_atari(BREAKOUT, batched=True, env_kwargs=env_kwargs, wrapper_kwargs=wrapper_kwargs)
    reference = make_reference(BREAKOUT, **wrapper_kwargs)
    env.reset(), reference.reset()
    for _ in range(40):
        (observation,), _, (done,), (info,) = env.step([FIRE])
        (expected,), *_ = reference.step([FIRE])
    assert (done, info["TimeLimit.truncated"], info["episode"]["l"]) == (True, True, 168)
    np.testing.assert_array_equal(info["terminal_observation"], expected)
    assert not observation[..., :3].any() and observation[..., 3].any()


@pytest.mark.parametrize(
    ("env_id", "exact_frames", "max_share"), [(PONG, False, 0.005), ("AirRaidNoFrameskip-v4", True, 0)]
)
def test_share_of_pixels_that_differ_from_sb3_wrappers(env_id, exact_frames, max_share):
    """AirRaid's screens are 250 rows high, which is no multiple of the frame's rows."""
    env = make_atari(env_id, 3, batched=True, exact_frames=exact_frames, wrapper_kwargs={"noop_max": 0})
    reference = make_reference(env_id)
    env.reset(), reference.reset()
    actions = np.random.default_rng(0).integers(6, size=40)
    assert np.mean([env.step([action] * 3)[0] != reference.step([action])[0] for action in actions]) <= max_share


def test_lost_life_is_not_terminal_when_disabled():
    env = make_atari(BREAKOUT, seed=0, batched=True, wrapper_kwargs={"terminal_on_life_loss": False})
    env.reset()
    steps = [env.step([FIRE]) for _ in range(60)]
    assert steps[-1][3][0]["lives"] < 5
    assert not any(dones[0] for _, _, dones, _ in steps)


def test_monitor_files_and_evaluation_report_whole_games():
    env = make_atari("SpaceInvadersNoFrameskip-v4", 2, seed=0, batched=True, monitor_dir="logs")
    scores, lengths = evaluate_policy(FirePolicy(), env, 2, return_episode_rewards=True)
    env.close()
    results = load_results("logs")
    assert sorted(zip(results.r, results.l, strict=True)) == sorted(zip(scores, lengths, strict=True))
    # No invader is worth less than 5, and at most 36 fit on the screen.
    assert min(scores) > 36


@pytest.mark.parametrize(
    ("env_id", "wrapper_kwargs", "is_sticky"),
    [(PONG, {}, False), ("ALE/Pong-v5", {}, True), (PONG, {"action_repeat_probability": 0.25}, True)],
)
def test_sticky_actions_make_emulators_diverge(env_id, wrapper_kwargs, is_sticky):
    env = make_atari(env_id, 2, seed=0, batched=True, wrapper_kwargs={"noop_max": 0} | wrapper_kwargs)
    env.reset()
    observations = np.array([env.step([2 + step % 2] * 2)[0] for step in range(30)])
    assert (observations[:, 0] != observations[:, 1]).any() == is_sticky


def test_seed_determines_start_state(pong):
    def get_start_frames(seed):
        pong.seed(seed), pong.reset()
        return [info["episode_frame_number"] for info in pong.step([NOOP, NOOP])[3]]

    assert get_start_frames(2**32 - 1) == get_start_frames(2**32 - 1) != get_start_frames(7)


def test_inspection_reads_batched_env(pong):
    pong.reset()
    step_counts = inspection.get_step_counts(pong)
    pong.step([NOOP, NOOP])
    assert inspection.get_step_counts(pong) != step_counts
    assert (inspection.is_atari(pong), inspection.get_stack_size(pong)) == (True, 4)
    assert not inspection.has_attribute(pong, "action_masks")


def test_transposed_observations_are_contiguous(pong):
    env = prepare_env(pong)
    assert env.reset().flags.c_contiguous and env.step([NOOP, NOOP])[0].flags.c_contiguous


def test_reset_discards_pending_step(pong):
    pong.reset(), pong.step_async([NOOP, NOOP]), pong.reset()
    assert all(info["episode_frame_number"] <= 30 + 12 for info in pong.step([NOOP, NOOP])[3])


@pytest.mark.parametrize("action", [-1, 6])
def test_invalid_action_raises(pong, action):
    pong.reset()
    with pytest.raises(ValueError, match=r"\[0, 6\)"):
        pong.step([NOOP, action])


def test_unpaired_step_calls_raise(pong):
    pong.reset()
    with pytest.raises(RuntimeError, match="must follow step_async"):
        pong.step_wait()
    pong.step_async([NOOP, NOOP])
    with pytest.raises(RuntimeError, match="must follow reset"):
        pong.step_async([NOOP, NOOP])


def test_deep_copy_has_its_own_emulators(pong):
    pong.reset()
    clone = copy.deepcopy(pong)
    clone.reset(), clone.close()
    assert pong.step([NOOP, NOOP])[0].shape == (2, 84, 84, 4)
    with pytest.raises(RuntimeError, match="closed"):
        clone.reset()


@pytest.mark.parametrize(
    ("kwargs", "name"),
    [
        ({"env_kwargs": {"difficulty": 1}}, "difficulty"),
        ({"env_kwargs": {"render_mode": "human"}}, "render_mode"),
        ({"wrapper_kwargs": {"action_repeat_probability": 0.1}}, "action_repeat_probability"),
        ({"n_envs": 0}, "n_envs"),
    ],
)
def test_unsupported_setting_raises(kwargs, name):
    with pytest.raises(ValueError, match=name):
        make_atari("ALE/Pong-v5", batched=True, **kwargs)
