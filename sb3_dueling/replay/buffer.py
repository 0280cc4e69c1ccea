"""The replay buffer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, PyTorchObs, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.memory import get_memory_limit
from sb3_dueling.replay.columns import (
    Column,
    convert_step,
    create_observation_column,
    get_min_frame_bytes,
    get_observation_bytes,
    take_observations,
    take_rows,
)
from sb3_dueling.replay.frame_pool import FramePool
from sb3_dueling.replay.frames import FrameArray
from sb3_dueling.replay.n_step import compute_n_step_returns
from sb3_dueling.replay.samplers import Priorities
from sb3_dueling.trees import get_leaves, map_leaves

Samples = ReplayBufferSamples | DictReplayBufferSamples
Observations = ArrayLike | dict[str, ArrayLike]

# Action, reward, done, timeout and continuation; TD error and sum tree
_SCALAR_BYTES, _PRIORITY_BYTES = 21, 13
# Fewer steps than this do not represent the frames' size: the codec has no dictionary yet.
_MIN_MEASURED_STEPS = 128
_MEMORY_CHECK_INTERVAL = 1024


class Transitions(NamedTuple):
    """
    n-step transitions, one a row, from which both SB3's samples and the learner's batch are built.

    :param observations: On the CPU, or on the device that holds the frames
    :param terminations: float32 1 where the window ends in a terminal state, and otherwise 0
    :param discounts: ``gamma`` to the power of each window's length, or None with ``n_steps=1``
    :param last_indices: The index of each window's last transition
    """

    observations: PyTorchObs
    actions: np.ndarray
    returns: np.ndarray
    next_observations: PyTorchObs
    terminations: np.ndarray
    discounts: np.ndarray | None
    last_indices: np.ndarray


class SampleRecord(NamedTuple):
    """One call of ``transitions``. ``is_drawn`` says whether ``indices`` came from the sampling distribution."""

    indices: np.ndarray
    is_drawn: bool
    transitions: Transitions
    samples: Samples


class CompactReplayBuffer(ReplayBuffer):
    """
    SB3's ``ReplayBuffer`` with each frame stored once and compressed, n-step returns, priorities and action masks.

    It keeps SB3's attribute names and layout, and allocates them on first use.

    :param buffer_size: Transitions kept, over all envs
    :param observation_space: Observation space
    :param action_space: Action space
    :param device: The device of the samples
    :param n_envs: Number of envs
    :param optimize_memory_usage: Accepted for compatibility with SB3; frames are always shared
    :param handle_timeout_termination: Whether a truncated episode is still bootstrapped
    :param n_steps: Length of the returns
    :param gamma: Discount factor of the returns
    :param priority_exponent: Exponent of prioritized replay, or None for uniform replay
    :param seed: Seed of the sampling
    """

    action_space: spaces.Discrete
    #: Shape ``(steps, n_envs, 2, bytes)``: one bit an illegal action, for the observation and the next one
    illegal_action_bits: np.ndarray | None = None
    #: While this is a list, ``transitions`` appends to it
    sample_records: list[SampleRecord] | None = None
    #: The device that holds the frames uncompressed, if they fit; None compresses them on the host
    frame_device: th.device | None = None
    # Whether each env is in an episode that the next `add` continues
    _unfinished: np.ndarray | bool = False
    # The steps stored since the last `add_action_masks`, and those stored in the interval before it
    _unmasked_step_count = _previous_unmasked_step_count = 0
    _drawn_indices: np.ndarray | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        priority_exponent: float | None = None,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        self.priority_exponent = priority_exponent
        self.rng = np.random.default_rng(seed)

    def _create_column(self, dtype: DTypeLike | None, *shape: int) -> np.ndarray:
        return np.zeros((self.buffer_size, self.n_envs, *shape), dtype)

    def _create_observation_column(self, space: spaces.Space, other: Column | None = None) -> Column:
        return create_observation_column(space, self.buffer_size, self.n_envs, other)

    @cached_property
    def observations(self) -> Column | dict[str, Column]:  # type: ignore[override]
        return map_leaves(self._create_observation_column, self.observation_space)

    @cached_property
    def next_observations(self) -> Column | dict[str, Column]:  # type: ignore[override]
        return map_leaves(self._create_observation_column, self.observation_space, self.observations)

    @cached_property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        return self._create_column(self.action_space.dtype, 1)

    @cached_property
    def rewards(self) -> np.ndarray:  # type: ignore[override]
        return self._create_column(np.float32)

    @cached_property
    def dones(self) -> np.ndarray:  # type: ignore[override]
        return self._create_column(np.float32)

    @cached_property
    def timeouts(self) -> np.ndarray:  # type: ignore[override]
        return self._create_column(np.float32)

    @cached_property
    def continues(self) -> np.ndarray:
        """Whether the next position holds the next step of the same episode."""
        return self._create_column(bool)

    @cached_property
    def priorities(self) -> Priorities | None:
        if self.priority_exponent is None:
            return None
        return Priorities(self.buffer_size * self.n_envs, self.priority_exponent)

    @property
    def frame_pools(self) -> set[FramePool]:
        columns = get_leaves(self.observations) + get_leaves(self.next_observations)
        return {column.pool for column in columns if type(column) is FrameArray}

    def is_overridden(self, *method_names: str) -> bool:
        """Whether a subclass or a patch has replaced one of these methods."""
        for name in method_names:
            if name in self.__dict__ or getattr(type(self), name) is not _BUILTIN_ATTRIBUTES[name]:
                return True
        return False

    def reset(self) -> None:
        super().reset()
        for name in COLUMN_NAMES:
            vars(self).pop(name, None)
        self._unfinished, self._unmasked_step_count = False, 0

    def end_episodes(self) -> None:
        """Declare that the next transition of each env does not follow from its last one."""
        self._unfinished = False

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[dict[str, Any]],
    ) -> None:
        """Add one transition an env. An invalid argument raises before the buffer changes."""
        step = self.pos
        timeouts = self.handle_timeout_termination and [info.get("TimeLimit.truncated", False) for info in infos]
        dones = convert_step(self.dones, done, "done")
        writes: list[tuple[Column, np.ndarray]] = []
        for columns, values, name in ((self.observations, obs, "obs"), (self.next_observations, next_obs, "next_obs")):
            if isinstance(columns, dict):
                for key, column in columns.items():
                    writes.append((column, convert_step(column, values[key], f"{name}[{key!r}]")))  # type: ignore
            else:
                writes.append((columns, convert_step(columns, values, name)))  # type: ignore[arg-type]
        writes += (
            (self.actions, convert_step(self.actions, action, "action")),
            (self.rewards, convert_step(self.rewards, reward, "reward")),
            (self.timeouts, convert_step(self.timeouts, timeouts, "infos")),
            (self.dones, dones),
        )
        if step % max(_MEMORY_CHECK_INTERVAL // self.n_envs, _MIN_MEASURED_STEPS) == 0 and self.frame_pools:
            self.check_memory()

        for column, value in writes:
            column[step] = value
        self.continues[step - 1] = self._unfinished
        self.continues[step] = False
        self._unfinished = np.logical_not(dones)
        if self.illegal_action_bits is not None:
            self.illegal_action_bits[step] = 0
        self._unmasked_step_count += 1
        if self.priorities is not None:
            self.priorities.add(np.arange(step * self.n_envs, (step + 1) * self.n_envs))
        self.pos = (step + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def allocate_action_masks(self) -> np.ndarray:
        """Return ``illegal_action_bits``, in which every action is legal when it is first allocated."""
        if self.illegal_action_bits is None:
            self.illegal_action_bits = self._create_column(np.uint8, 2, (int(self.action_space.n) + 7) // 8)
        return self.illegal_action_bits

    def add_action_masks(self, action_masks: np.ndarray, next_action_masks: np.ndarray) -> None:
        """Attach masks of shape ``(n_envs, action_count)`` to the step that the preceding ``add`` stored."""
        shape = (self.n_envs, int(self.action_space.n))
        if not action_masks.shape == next_action_masks.shape == shape:
            raise ValueError(
                f"Action masks must have shape {shape}, got {action_masks.shape, next_action_masks.shape}."
            )
        # One long interval is a buffer that was filled by hand. Two in a row are an `add` that multiplies steps.
        step_count = self._unmasked_step_count
        if min(step_count, self._previous_unmasked_step_count) > 1 and self.is_overridden("add"):
            raise ValueError(f"With action masks, {type(self).__name__}.add() must store at most one step a call.")
        self._previous_unmasked_step_count, self._unmasked_step_count = step_count, 0
        # A subclass's `add` may have dropped the step.
        if step_count > 0:
            is_illegal = np.logical_not(np.concatenate((action_masks, next_action_masks), 1))
            self.allocate_action_masks()[self.pos - 1] = np.packbits(is_illegal.reshape(shape[0], 2, -1), 2)

    def get_action_masks(self, indices: np.ndarray, last_indices: np.ndarray) -> np.ndarray | None:
        """The masks of the observations at ``indices`` and of the next observations at ``last_indices``, stacked."""
        if self.illegal_action_bits is None:
            return None
        bits = self.illegal_action_bits
        selected_bits = np.array([take_rows(bits, indices)[:, 0], take_rows(bits, last_indices)[:, 1]])
        return np.unpackbits(~selected_bits, axis=2, count=int(self.action_space.n)).view(bool)

    def sample_indices(self, batch_size: int) -> np.ndarray:
        """Draw indices, each ``position * n_envs + env_index``, uniformly or by priority."""
        transition_count = self.size() * self.n_envs
        if transition_count == 0:
            raise ValueError("The replay buffer is empty.")
        if self.priorities is not None:
            return self.priorities.sample_indices(batch_size, self.rng)
        # Faster than `rng.integers`.
        return (self.rng.random(batch_size) * transition_count).astype(np.intp)

    def update_priorities(self, indices: np.ndarray, td_errors: np.ndarray) -> None:
        if self.priorities is not None:
            self.priorities.update(indices, td_errors)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        # SB3's hook takes positions only, so the envs of the draw reach it through the attribute.
        self._drawn_indices = self.sample_indices(batch_size)
        try:
            return self._get_samples(self._drawn_indices // self.n_envs, env=env)
        finally:
            self._drawn_indices = None

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        indices = self._drawn_indices
        if indices is None or not np.array_equal(indices // self.n_envs, batch_inds):
            indices = np.asarray(batch_inds) * self.n_envs + self.rng.integers(self.n_envs, size=len(batch_inds))
        return self.transitions(indices, env)

    def transitions(self, indices: np.ndarray, env: VecNormalize | None = None) -> Samples:
        """The n-step transitions that start at ``indices``, each ``position * n_envs + env_index``, on ``device``."""
        indices = np.asarray(indices)
        transitions = self.gather_transitions(indices, env)

        def convert_column(values: np.ndarray) -> th.Tensor:
            return self.to_torch(values[:, None])

        def move_observations(tensor: th.Tensor) -> th.Tensor:
            return self.to_torch(tensor.numpy() if tensor.is_cpu else tensor, copy=False)  # type: ignore[arg-type]

        samples = (DictReplayBufferSamples if isinstance(self.observations, dict) else ReplayBufferSamples)(
            observations=map_leaves(move_observations, transitions.observations),
            actions=convert_column(transitions.actions),
            next_observations=map_leaves(move_observations, transitions.next_observations),
            dones=convert_column(transitions.terminations),
            rewards=convert_column(transitions.returns),
            discounts=None if transitions.discounts is None else convert_column(transitions.discounts),
        )
        if self.sample_records is not None:
            is_drawn = self._drawn_indices is not None and np.array_equal(indices, self._drawn_indices)
            self.sample_records.append(SampleRecord(indices, is_drawn, transitions, samples))
        return samples

    def gather_transitions(self, indices: np.ndarray, env: VecNormalize | None = None) -> Transitions:
        """``transitions`` without the conversion to SB3's layout."""
        if self.n_steps == 1:
            returns, discounts, last_indices = self._normalize_reward(self.rewards.take(indices), env), None, indices
        else:
            returns, discounts, last_indices = compute_n_step_returns(
                indices,
                self.rewards,
                self.continues,
                self.n_steps,
                self.gamma,
                lambda rewards: self._normalize_reward(rewards, env),
            )
        terminations = self.dones.take(last_indices) * (1 - self.timeouts.take(last_indices))
        observations, next_observations = self._gather_observations(indices, last_indices, env)
        actions = self.actions.take(indices)
        return Transitions(observations, actions, returns, next_observations, terminations, discounts, last_indices)

    def _gather_observations(
        self, indices: np.ndarray, last_indices: np.ndarray, env: VecNormalize | None
    ) -> list[PyTorchObs]:
        # VecNormalize needs NumPy arrays, and would copy them even with norm_obs=False.
        normalizer = env if env is not None and env.norm_obs else None

        def take_pair(column: Column, next_column: Column) -> tuple[Any, Any]:
            if type(column) is FrameArray:
                column.pool.select_store(self.frame_device, self.size() * self.n_envs, self.buffer_size * self.n_envs)
            return take_observations(column, next_column, indices, last_indices, on_host=normalizer is not None)

        pair = map_leaves(take_pair, self.observations, self.next_observations)
        if isinstance(pair, dict):
            pair = [{key: entry[side] for key, entry in pair.items()} for side in range(2)]
        return [map_leaves(_convert_to_tensor, self._normalize_obs(values, normalizer)) for values in pair]

    def estimate_full_bytes(self, stack_size: int | None = None) -> int:
        """
        The host memory of the full buffer: from the frames' measured size, or a lower bound while there are too few.

        :param stack_size: Steps in one observation, if known. It raises the lower bound.
        """
        observation_spaces = get_leaves(self.observation_space)
        transition_bytes: float = _SCALAR_BYTES + sum(map(get_observation_bytes, observation_spaces))
        if self.priority_exponent is not None:
            transition_bytes += _PRIORITY_BYTES
        if self.illegal_action_bits is not None:
            transition_bytes += self.illegal_action_bits[0, 0].nbytes
        if self.size() >= _MIN_MEASURED_STEPS:
            transition_bytes += sum(pool.host_byte_count for pool in self.frame_pools) / (self.size() * self.n_envs)
        elif stack_size is not None:
            transition_bytes += sum(get_min_frame_bytes(space, stack_size) for space in observation_spaces)
        return int(transition_bytes * self.buffer_size * self.n_envs)

    def check_memory(self, stack_size: int | None = None) -> None:
        """Raise ``ValueError`` if ``estimate_full_bytes`` exceeds the memory limit of the process."""
        required_bytes, memory_limit = self.estimate_full_bytes(stack_size), get_memory_limit()
        if required_bytes > memory_limit:
            capacity = self.buffer_size * self.n_envs
            raise ValueError(
                f"A replay buffer of {capacity:,} transitions needs {required_bytes / 1e9:.1f} GB "
                f"({required_bytes // capacity:,} bytes each), and this process is limited to "
                f"{memory_limit / 1e9:.1f} GB. Lower buffer_size: {capacity * memory_limit // required_bytes // 2:,} "
                "would take half of the limit."
            )


_BUILTIN_ATTRIBUTES = {name: getattr(CompactReplayBuffer, name) for name in dir(CompactReplayBuffer)}
#: The attributes that hold transitions
COLUMN_NAMES = {
    "illegal_action_bits",
    *(name for name, attribute in _BUILTIN_ATTRIBUTES.items() if isinstance(attribute, cached_property)),
}


def _convert_to_tensor(values: np.ndarray | th.Tensor) -> th.Tensor:
    # `th.as_tensor` takes twice as long.
    return th.from_numpy(values) if isinstance(values, np.ndarray) else values


def is_compact_buffer(buffer: object) -> TypeGuard[CompactReplayBuffer]:
    return isinstance(buffer, CompactReplayBuffer)


def get_chronological_positions(buffer: BaseBuffer) -> np.ndarray:
    """The filled positions of the ring, oldest first."""
    return (buffer.pos + np.arange(-buffer.size(), 0)) % buffer.buffer_size
