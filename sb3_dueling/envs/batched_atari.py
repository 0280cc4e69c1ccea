"""An Atari ``VecEnv`` whose emulators step on native threads, while Python continues."""

import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_dueling.envs.atari_preprocessing import DEFAULT_FRAME_STACK, AtariPreprocessing
from sb3_dueling.envs.emulator import NO_LIMIT, find_active_wrappers
from sb3_dueling.envs.episode_log import EpisodeLog
from sb3_dueling.envs.screens import BatchWarper, warp_screen

_SEED_MODULUS = 2**31
# AtariVectorEnv does not capture the last screen of an episode that it truncates, so step_wait applies the limits.
_UNREACHABLE_FRAME_LIMIT = 2**30

Counters = Mapping[str, np.ndarray]
#: The frame stacks, unclipped rewards, game-over flags and ale-py's info arrays
EmulatorStep = tuple[np.ndarray, np.ndarray, np.ndarray, Counters]


class BatchedAtariVecEnv(VecEnv, EzPickle):
    """
    ``make_atari``'s monitored, preprocessed and frame-stacked env, over ale-py's ``AtariVectorEnv``.

    All emulators advance together. So the start actions that the standard wrappers take inside ``reset`` (NOOP after a
    lost life; then FIRE and action 2, in a game with FIRE) replace the agent's first actions of the next episode.
    It cannot render. A copy or a pickle has new emulators and writes no monitor files.

    :param env_id: Any Atari id, such as ``PongNoFrameskip-v4`` or ``ALE/Pong-v5``
    :param n_envs: Number of emulators
    :param seed: Seed of the first emulator; the others count up from it
    :param frame_stack: Frames in one observation. With 1, ``VecFrameStack`` can be applied instead.
    :param monitor_dir: Directory for one ``INDEX.monitor.csv`` per emulator, or None to write no files
    :param env_kwargs: For ``gym.make``. ``mode``, ``difficulty`` and ``render_mode="human"`` are not supported.
    :param wrapper_kwargs: The arguments of :class:`AtariPreprocessing`
    :param thread_count: Number of emulator threads; by default, one per core available to the process
    :param exact_frames: Whether frames have ``AtariWrapper``'s bytes. Otherwise each emulator thread converts to
        grayscale before it pools, and then resizes, which changes pixels at the edges of moving objects.
    """

    #: ``step_async`` returns while the emulators run, so the caller can work until ``step_wait``.
    steps_asynchronously = True

    def __init__(
        self,
        env_id: str,
        n_envs: int = 1,
        seed: int | None = None,
        frame_stack: int = DEFAULT_FRAME_STACK,
        monitor_dir: str | os.PathLike[str] | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrapper_kwargs: dict[str, Any] | None = None,
        thread_count: int | None = None,
        exact_frames: bool = True,
    ) -> None:
        EzPickle.__init__(
            self, env_id, n_envs, seed, frame_stack, None, env_kwargs, wrapper_kwargs, thread_count, exact_frames
        )
        thread_count = (os.process_cpu_count() or 1) if thread_count is None else thread_count
        for name, count in {"n_envs": n_envs, "frame_stack": frame_stack, "thread_count": thread_count}.items():
            if count < 1:
                raise ValueError(f"{name} must be an integer >= 1, got {count}.")
        # The unbatched env validates and resolves the settings, so both envs interpret them alike.
        self.reference_env = settings = _make_reference_env(env_id, env_kwargs or {}, wrapper_kwargs or {})
        game = cast(AtariEnv, settings.unwrapped)
        self._collector = ThreadPoolExecutor(1, "atari_collector", _disable_wakeup_preemption)
        # The emulator threads inherit the scheduling policy of the thread that creates them.
        creation = self._collector.submit(_make_emulators, settings, n_envs, thread_count, exact_frames)
        self._emulators: AtariVectorEnv | None = creation.result()
        self._warper = BatchWarper(settings.screen_size)
        self._pending_step: Future[EmulatorStep] | None = None
        #: The last observations, of shape (n_envs, frame_stack, height, width)
        self._stacks: np.ndarray | None = None
        self._frame_limit = game.ale.getInt("max_num_frames_per_episode") or NO_LIMIT
        self._stack_shape = (n_envs, frame_stack, settings.screen_size, settings.screen_size)
        self._action_count = len(game.get_action_meanings())
        # The start actions are the action indices below this bound, from 0 after a lost life and from 1 otherwise.
        self._start_action_end = 3 if settings.presses_fire else 1
        self._logs = [
            EpisodeLog(env_id, None if monitor_dir is None else Path(monitor_dir, str(index)))
            for index in range(n_envs)
        ]
        self._shared_attributes: dict[str, Any] = {
            "ale": self._emulators.ale,
            "get_action_meanings": game.get_action_meanings,
            "metadata": {"render_modes": []},
            "render_mode": None,
            "spec": game.spec,
            "stack_size": frame_stack,
            "total_steps": 0,
        }
        self._scores = np.zeros(n_envs)
        self._lives, self._start_frames, self._game_steps, self._start_actions = np.zeros((4, n_envs), np.int64)
        shape = (settings.screen_size, settings.screen_size, frame_stack)
        VecEnv.__init__(self, n_envs, spaces.Box(0, 255, shape, np.uint8), game.action_space)
        self.action_space.seed(seed)
        self.seed(seed)

    def reset(self) -> np.ndarray:
        """Restart every game."""
        emulators = self._get_emulators()
        self._discard_pending_step()
        seeds = np.array([-1 if seed is None else seed % _SEED_MODULUS for seed in self._seeds])
        self._reset_seeds()
        self._reset_options()
        screens, counters = emulators.reset(seed=seeds)
        self._start_games(np.arange(self.num_envs), counters)
        # Here all emulators start together, so the start actions need not replace the agent's.
        for action in range(1, self._start_action_end):
            screens, scores, _, _, counters = emulators.step(np.full(self.num_envs, action))
            self._scores += scores
        self._start_actions[:] = self._start_action_end
        self._lives[:] = counters["lives"]
        self._stacks = np.zeros(self._stack_shape, np.uint8)
        self._stacks[:, -1] = self._warper.warp(screens[:, 0])
        return self._stacks.transpose(0, 2, 3, 1)

    def step_async(self, actions: np.ndarray) -> None:
        emulators = self._get_emulators()
        if self._pending_step is not None or self._stacks is None:
            raise RuntimeError("step_async() must follow reset() or step_wait().")
        actions = np.asarray(actions, np.int64).reshape(self.num_envs)
        # An invalid action would raise in an emulator thread, and recv() would never return.
        if actions.min() < 0 or actions.max() >= self._action_count:
            raise ValueError(f"actions must be in [0, {self._action_count}), got {actions}.")
        actions = np.where(self._start_actions < self._start_action_end, self._start_actions, actions)
        self._start_actions += 1
        self._shared_attributes["total_steps"] += self.reference_env.frame_skip
        emulators.send(actions)
        self._pending_step = self._collector.submit(self._collect_step, emulators, self._stacks)

    def step_wait(self) -> VecEnvStepReturn:
        if self._pending_step is None:
            raise RuntimeError("step_wait() must follow step_async().")
        stacks, scores, is_game_over, counters = self._pending_step.result()
        self._pending_step, self._stacks = None, stacks
        self._scores += scores
        self._game_steps += 1
        lives, frame_counts = counters["lives"], counters["episode_frame_number"]
        terminated = is_game_over
        if self.reference_env.terminal_on_life_loss:
            terminated = is_game_over | ((lives > 0) & (lives < self._lives))
        is_life_lost = (self._lives > 0) & (is_game_over | (lives < self._lives))
        self._lives[:] = lives
        is_timed_out = (frame_counts >= self._frame_limit) | (self._game_steps >= self.reference_env.step_limit)
        is_timed_out &= ~is_game_over
        dones = terminated | is_timed_out
        infos: list[dict[str, Any]] = [
            {"lives": life_count, "episode_frame_number": count, "frame_number": total, "TimeLimit.truncated": False}
            for life_count, count, total in zip(
                lives.tolist(), frame_counts.tolist(), counters["frame_number"].tolist(), strict=True
            )
        ]
        for index in dones.nonzero()[0].tolist():
            terminal_stack = stacks[index].copy()
            stacks[index, :-1] = 0
            if is_game_over[index]:  # The emulator has restarted, so the newest frame is the next game's first.
                final_screen = counters["final_obs"][index, 0]
                terminal_stack[-1] = warp_screen(final_screen, self.reference_env.screen_size)[..., 0]
            infos[index]["terminal_observation"] = terminal_stack.transpose(1, 2, 0)
            infos[index]["TimeLimit.truncated"] = not terminated[index]
            self._start_actions[index] = 0
            if is_game_over[index] or is_timed_out[index]:
                self._finish_game(index, is_game_over[index], counters, infos[index])
        if is_timed_out.any():
            screens, counters = self._get_emulators().reset(options={"reset_mask": is_timed_out})
            stacks[is_timed_out, -1] = self._warper.warp(screens[:, 0])[is_timed_out]
            self._start_games(is_timed_out, counters)
        rewards = np.sign(scores) if self.reference_env.clip_reward else scores
        rewards = rewards - self.reference_env.life_loss_penalty * is_life_lost
        return stacks.transpose(0, 2, 3, 1), rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._discard_pending_step()
        self._collector.shutdown()
        # The threads end with the last reference to the emulators.
        self._emulators = self._shared_attributes["ale"] = None
        self.reference_env.close()
        for log in self._logs:
            log.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        logs = [self._logs[index] for index in self._get_indices(indices)]
        if attr_name in self._shared_attributes:
            return [self._shared_attributes[attr_name]] * len(logs)
        return [getattr(log, attr_name) for log in logs]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError(f"Cannot set {attr_name}: the emulators of a BatchedAtariVecEnv are not gym.Envs.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """True for ``Monitor``, so that ``evaluate_policy`` reads the game's own score from ``info["episode"]``."""
        return [wrapper_class in (Monitor, AtariPreprocessing) for _ in self._get_indices(indices)]

    def _get_emulators(self) -> AtariVectorEnv:
        if self._emulators is None:
            raise RuntimeError("This BatchedAtariVecEnv is closed.")
        return self._emulators

    def _discard_pending_step(self) -> None:
        if self._pending_step is not None:
            wait([self._pending_step])
            self._pending_step = None

    def _collect_step(self, emulators: AtariVectorEnv, previous_stacks: np.ndarray) -> EmulatorStep:
        """Run on the collector thread. Each call here releases the GIL, and the copy overlaps the emulation."""
        stacks = np.empty_like(previous_stacks)
        stacks[:, :-1] = previous_stacks[:, 1:]
        screens, scores, is_game_over, _, counters = emulators.recv()
        stacks[:, -1] = self._warper.warp(screens[:, 0])
        return stacks, scores, is_game_over, counters

    def _start_games(self, selection: np.ndarray | int, counters: Counters) -> None:
        self._start_frames[selection] = (counters["frame_number"] - counters["episode_frame_number"])[selection]
        self._lives[selection] = counters["lives"][selection]
        self._scores[selection] = self._game_steps[selection] = 0
        self._start_actions[selection] = 1

    def _finish_game(self, index: int, has_restarted: bool, counters: Counters, info: dict[str, Any]) -> None:
        if has_restarted:  # The counters are those of the next game.
            info["frame_number"] -= info["episode_frame_number"]
            info["episode_frame_number"] = info["frame_number"] - int(self._start_frames[index])
            info["lives"] = 0
        score, step_count = float(self._scores[index]), int(self._game_steps[index])
        info["episode"] = self._logs[index].record_episode(score, info["episode_frame_number"], step_count)
        if has_restarted:
            self._start_games(index, counters)


def _disable_wakeup_preemption() -> None:
    """Keep this thread from preempting the one that wakes it, which would stall ``step_async`` for milliseconds."""
    with suppress(AttributeError, OSError):  # Only Linux has this policy, and a sandbox may refuse it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _make_reference_env(env_id: str, env_kwargs: dict[str, Any], wrapper_kwargs: dict[str, Any]) -> AtariPreprocessing:
    """Make the unbatched env, or raise ``ValueError`` if ``AtariVectorEnv`` has no equivalent of a setting."""
    if env_kwargs.get("render_mode") == "human":
        raise ValueError('batched=True does not support render_mode="human".')
    game = gym.make(env_id, **env_kwargs)
    env = AtariPreprocessing(game, **wrapper_kwargs | {"limit_agent_steps": True})
    assert game.unwrapped.spec is not None
    game_kwargs = game.unwrapped.spec.kwargs
    unsupported = [name for name in ("mode", "difficulty") if game_kwargs.get(name) is not None]
    unsupported += find_active_wrappers(game)
    if type(game.unwrapped) is not AtariEnv:
        unsupported.append(type(game.unwrapped).__name__)
    if env.action_repeat_probability > 0 and _get_game_stickiness(env) > 0:
        unsupported.append("action_repeat_probability on an id that has sticky actions")
    if unsupported:
        raise ValueError(f"batched=True does not support {', '.join(unsupported)}.")
    return env


def _get_game_stickiness(env: gym.Env) -> float:
    return cast(AtariEnv, env.unwrapped).ale.getFloat("repeat_action_probability")


def _make_emulators(settings: AtariPreprocessing, n_envs: int, thread_count: int, exact_frames: bool) -> AtariVectorEnv:
    assert settings.unwrapped.spec is not None
    game_kwargs = settings.unwrapped.spec.kwargs
    # AtariWrapper pools in RGB, converts, and then resizes. ale-py has no such order, so it returns the pooled screens.
    screen_shape = settings.unwrapped.observation_space.shape or ()
    shape = screen_shape if exact_frames else (settings.screen_size, settings.screen_size)
    return AtariVectorEnv(
        game_kwargs["game"],
        n_envs,
        num_threads=min(n_envs, thread_count),
        max_num_frames_per_episode=_UNREACHABLE_FRAME_LIMIT,
        repeat_action_probability=settings.action_repeat_probability or _get_game_stickiness(settings),
        full_action_space=game_kwargs.get("full_action_space", False),
        autoreset_mode=AutoresetMode.SAME_STEP,
        img_height=shape[0],
        img_width=shape[1],
        grayscale=len(shape) == 2,
        stack_num=1,
        frameskip=settings.frame_skip,
        maxpool=settings.frame_skip > 1,
        noop_max=settings.noop_max + 1,  # An exclusive bound
        reward_clipping=False,
        use_fire_reset=False,
    )
