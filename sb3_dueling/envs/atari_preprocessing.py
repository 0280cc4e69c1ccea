"""The standard Atari preprocessing of one env, with the same bytes as SB3's ``AtariWrapper``."""

import math
from numbers import Integral, Real
from typing import Any, cast

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from gymnasium import spaces
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.type_aliases import AtariResetReturn, AtariStepReturn

from sb3_dueling.envs.emulator import (
    NO_LIMIT,
    find_active_wrappers,
    get_game_settings,
    get_time_limits,
    swap_game_settings,
    swap_time_limit,
)
from sb3_dueling.envs.inspection import is_atari
from sb3_dueling.envs.screens import ObservationPool, PalettePool, warp_screen

gym.register_envs(ale_py)

DEFAULT_FRAME_SKIP = 4
DEFAULT_FRAME_STACK = 4


class AtariPreprocessing(gym.Wrapper[np.ndarray, int, np.ndarray, int]):
    """
    A faster ``AtariWrapper``, with the same arguments and, on ``NoFrameskip`` ids, the same output.

    The game's own frame skip is disabled during its calls, so a step is exactly ``frame_skip`` frames for every id
    family, and the wrappers beneath it step once per frame. The id's sticky actions stay. Put ``Monitor`` beneath it
    to log the game's own score.

    :param env: An Atari game with RGB or grayscale observations, as ``gym.make`` returns it
    :param noop_max: An episode starts with up to this many no-op frames
    :param frame_skip: Frames per step, of which the last two are max-pooled. By default 4, or the ``frameskip`` given
        to ``gym.make`` if that is above 1.
    :param screen_size: Height and width of the grayscale output
    :param terminal_on_life_loss: Whether a lost life ends the episode, without restarting the game
    :param clip_reward: Whether rewards are replaced by their sign
    :param action_repeat_probability: Sticky actions, in addition to the id's own
    :param limit_agent_steps: Whether ``max_episode_steps`` counts agent steps on a game without a frame skip, where
        ``AtariWrapper`` counts frames. On a game with a frame skip, it always does.
    :param life_loss_penalty: Subtracted from the reward, after clipping, of a step that loses a life or ends a game
        that has lives. A ``Monitor`` beneath this wrapper logs the score without it.
    """

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        frame_skip: int | None = None,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
        limit_agent_steps: bool = False,
        life_loss_penalty: float = 0.0,
    ) -> None:
        _check_game(env)
        if not (isinstance(life_loss_penalty, float | Real) and 0 <= life_loss_penalty < math.inf):
            raise ValueError(f"life_loss_penalty must be a finite number >= 0, got {life_loss_penalty!r}.")
        game = cast(AtariEnv, env.unwrapped)
        game_frameskip, self._observation_type = get_game_settings(game)
        self._time_limits = get_time_limits(env) if limit_agent_steps or game_frameskip != 1 else {}
        action_meanings = game.get_action_meanings()
        # A few games, such as Backgammon, have no NOOP among their actions, and SB3's wrappers assert on them.
        has_noop = action_meanings[0] == "NOOP"
        if action_repeat_probability > 0 and not has_noop:
            raise ValueError(
                f"action_repeat_probability requires a NOOP action, but the actions are {action_meanings}."
            )

        self.noop_max = noop_max if has_noop else 0
        self.frame_skip = _resolve_frame_skip(game, frame_skip)
        self.screen_size = screen_size
        self.terminal_on_life_loss = terminal_on_life_loss
        self.clip_reward = clip_reward
        self.life_loss_penalty = float(life_loss_penalty)
        self.action_repeat_probability = action_repeat_probability
        self.presses_fire = action_meanings[:2] == ["NOOP", "FIRE"] and len(action_meanings) >= 3
        #: Agent steps after which an episode is truncated
        self.step_limit = min(self._time_limits.values(), default=NO_LIMIT)

        reads_palette = type(game) is AtariEnv and self._observation_type == "rgb" and not find_active_wrappers(env)
        if action_repeat_probability > 0:
            env = atari_wrappers.StickyActionEnv(env, action_repeat_probability)
        if self.noop_max > 0:
            env = atari_wrappers.NoopResetEnv(env, noop_max)
        env = self._skipper = _SkipAndWarp(env, self.frame_skip, screen_size, reads_palette)
        if terminal_on_life_loss:
            env = atari_wrappers.EpisodicLifeEnv(env)
        super().__init__(atari_wrappers.FireResetEnv(env) if self.presses_fire else env)
        self._game = game

    @property
    def episode_steps(self) -> list[int]:
        """The agent steps of each finished episode, in the order of ``Monitor.episode_lengths``, which are frames."""
        return self._skipper.episode_steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> AtariResetReturn:
        settings = self._override_settings(is_last_step=False)
        try:
            return self.env.reset(seed=seed, options=options)
        finally:
            self._restore_settings(settings)

    def step(self, action: int) -> AtariStepReturn:
        self._skipper.agent_step_count += 1
        life_count = self._game.ale.lives()
        settings = self._override_settings(is_last_step=self._skipper.agent_step_count >= self.step_limit)
        try:
            frame, reward, terminated, truncated, info = self.env.step(action)
        finally:
            self._restore_settings(settings)
        reward = np.sign(float(reward)) if self.clip_reward else float(reward)
        # Some games end without decrementing their counter.
        if life_count and (terminated or self._game.ale.lives() < life_count):
            reward -= self.life_loss_penalty
        return frame, reward, terminated, truncated, info

    def _override_settings(self, is_last_step: bool) -> tuple:
        """Disable the frame skip and the time limits for one call, so that the given env stays usable on its own."""
        # The TimeLimit itself truncates the last step, so that a Monitor above it logs the episode.
        for wrapper in self._time_limits:
            swap_time_limit(wrapper, self.frame_skip if is_last_step else NO_LIMIT, from_now=is_last_step)
        return swap_game_settings(self._game, 1, self._observation_type)

    def _restore_settings(self, settings: tuple) -> None:
        swap_game_settings(self._game, *settings)
        for wrapper, step_limit in self._time_limits.items():
            swap_time_limit(wrapper, step_limit)


class _SkipAndWarp(gym.Wrapper[np.ndarray, int, np.ndarray, int]):
    """``MaxAndSkipEnv`` and ``WarpFrame`` in one. With ``reads_palette``, the game converts no screen to RGB."""

    def __init__(self, env: gym.Env, frame_skip: int, screen_size: int, reads_palette: bool) -> None:
        super().__init__(env)
        shape, dtype = env.observation_space.shape, env.observation_space.dtype
        assert shape is not None and dtype is not None
        self.observation_space = spaces.Box(0, 255, (screen_size, screen_size, 1), dtype.type)
        self.agent_step_count = 0
        self.episode_steps: list[int] = []
        self._game = cast(AtariEnv, env.unwrapped)
        self._slots = range(2 - frame_skip, 2)
        self._screen_size = screen_size
        self._reads_palette = reads_palette
        self._pool = PalettePool(shape, screen_size) if reads_palette else ObservationPool(shape, dtype, screen_size)
        self._is_first_step = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> AtariResetReturn:
        self.agent_step_count = 0
        screen, info = self.env.reset(seed=seed, options=options)
        return warp_screen(screen, self._screen_size), info

    def step(self, action: int) -> AtariStepReturn:
        if self._is_first_step:
            return self._take_first_step(action)
        if self._reads_palette:
            # RAM is the cheapest observation. AtariPreprocessing restores the type when its call ends.
            settings = swap_game_settings(self._game, 1, "ram")
            step = self._run_frames(action)
            swap_game_settings(self._game, *settings)
            return step
        return self._run_frames(action)

    def _take_first_step(self, action: int) -> AtariStepReturn:
        """Step with the game's real observations, which Gymnasium's checker inspects, and count the frames."""
        start = self._game.ale.getFrameNumber()
        step = self._run_frames(action)
        frame_count = self._game.ale.getFrameNumber() - start
        if frame_count >= 2 * len(self._slots) > 2:
            raise ValueError(
                f"A step with frame_skip={len(self._slots)} took {frame_count} frames, because a wrapper beneath "
                f"AtariPreprocessing also skips frames: {self.env}. Remove that wrapper, or pass frame_skip=1."
            )
        self._is_first_step = False
        return step

    def _run_frames(self, action: int) -> AtariStepReturn:
        total_reward = 0.0
        for slot in self._slots:
            screen, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            if slot >= 0:
                self._pool.capture(slot, screen, self._game.ale)
            if terminated or truncated:
                self.episode_steps.append(self.agent_step_count)
                break
        return self._pool.render(), total_reward, terminated, truncated, info


def _check_game(env: gym.Env) -> None:
    if not is_atari(env):
        raise ValueError(f"AtariPreprocessing requires an Atari game, got {env.unwrapped}.")
    shape = env.observation_space.shape or ()
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"AtariPreprocessing requires one RGB or grayscale screen per observation, got {env.observation_space}. "
            'Use obs_type="rgb" or "grayscale", and stack frames after preprocessing.'
        )
    if not isinstance(env.action_space, spaces.Discrete):
        raise ValueError(f"AtariPreprocessing requires Discrete actions, got {env.action_space}.")


def _resolve_frame_skip(game: AtariEnv, frame_skip: int | None) -> int:
    """Return the frames per step. A ``frameskip`` that is no id family's default was chosen by the user, and holds."""
    if frame_skip is not None and not (isinstance(frame_skip, Integral) and frame_skip >= 1):
        raise ValueError(f"frame_skip must be an integer >= 1, got {frame_skip!r}.")
    game_frameskip, _ = get_game_settings(game)
    if isinstance(game_frameskip, tuple):
        registered_spec = gym.registry.get(game.spec.id) if game.spec else None
        if registered_spec is None or registered_spec.kwargs.get("frameskip") != game_frameskip:
            raise ValueError(f"AtariPreprocessing requires a constant frame skip, got frameskip={game_frameskip}.")
    elif game_frameskip not in (1, DEFAULT_FRAME_SKIP):
        if frame_skip not in (None, game_frameskip):
            raise ValueError(f"frame_skip={frame_skip} conflicts with the game's frameskip={game_frameskip}.")
        return game_frameskip
    return frame_skip or DEFAULT_FRAME_SKIP
