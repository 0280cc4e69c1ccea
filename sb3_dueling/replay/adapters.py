"""One interface for the model over ``CompactReplayBuffer`` and over any other SB3 replay buffer."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.replay.batch import Batch
from sb3_dueling.replay.buffer import CompactReplayBuffer, SampleRecord, Samples, is_compact_buffer
from sb3_dueling.trees import get_leaves


class ReplayAdapter:
    """Any SB3 buffer: it has no priorities, no action masks and no episode boundaries of its own."""

    stores_action_masks = False

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._first_action = int(getattr(buffer.action_space, "start", 0))

    def sample(
        self, batch_size: int, normalizer: VecNormalize | None, gamma: float, n_steps: int, beta: float
    ) -> Batch:
        return self._convert_samples(self.buffer.sample(batch_size, env=normalizer), gamma)

    def _convert_samples(self, samples: Samples, gamma: float) -> Batch:
        # A custom buffer may return its own named tuple, without `discounts`.
        discounts = getattr(samples, "discounts", None)
        discounts = (1 - samples.dones.float().ravel()) * (gamma if discounts is None else discounts.float().ravel())
        actions, returns = samples.actions.long().ravel() - self._first_action, samples.rewards.float().ravel()
        return Batch(samples.observations, actions, returns, discounts, samples.next_observations)

    def update_priorities(self, indices: np.ndarray, td_errors: th.Tensor) -> None:
        """``td_errors`` is on the CPU."""

    def add_action_masks(self, action_masks: np.ndarray, next_action_masks: np.ndarray) -> None:
        """Attach masks of shape ``(n_envs, action_count)`` to the step that was added last."""

    def end_episodes(self) -> None:
        """The next transition of each env does not follow from its last one."""

    def set_frame_device(self, device: th.device | None) -> None:
        """Hold the frames on ``device`` if they fit, or with None on the host."""

    def set_rng(self, rng: np.random.Generator) -> None:
        """Sample with ``rng``."""

    def check_memory(self, stack_size: int) -> None:
        """Raise ``ValueError`` if the full buffer cannot fit in memory."""


class CompactReplayAdapter(ReplayAdapter):
    buffer: CompactReplayBuffer
    stores_action_masks = True

    def sample(
        self, batch_size: int, normalizer: VecNormalize | None, gamma: float, n_steps: int, beta: float
    ) -> Batch:
        buffer = self.buffer
        buffer.gamma, buffer.n_steps = gamma, n_steps
        # Training skips these methods unless one is overridden.
        if buffer.is_overridden("sample", "_get_samples", "transitions", "to_torch"):
            return self._sample_through_override(batch_size, normalizer, beta)
        indices = buffer.sample_indices(batch_size)
        observations, actions, returns, next_observations, terminations, discounts, last_indices = (
            buffer.gather_transitions(indices, normalizer)
        )
        actions = actions.astype(np.int64, copy=False)
        batch = Batch(
            observations,
            th.from_numpy(actions - self._first_action if self._first_action else actions),
            th.from_numpy(returns),
            th.from_numpy((1 - terminations) * (float(gamma) if discounts is None else discounts)),
            next_observations,
        )
        return self._add_weights_and_masks(batch, indices, last_indices, beta)

    def _add_weights_and_masks(self, batch: Batch, indices: np.ndarray, last_indices: np.ndarray, beta: float) -> Batch:
        if self.buffer.priorities is not None:
            batch = batch._replace(
                weights=th.from_numpy(self.buffer.priorities.compute_weights(indices, beta)), indices=indices
            )
        if (masks := self.buffer.get_action_masks(indices, last_indices)) is not None:
            batch = batch._replace(action_masks=th.from_numpy(masks[0]), next_action_masks=th.from_numpy(masks[1]))
        return batch

    def _sample_through_override(self, batch_size: int, normalizer: VecNormalize | None, beta: float) -> Batch:
        """Call the public ``sample``, and find out which stored transitions it returned."""
        buffer = self.buffer
        records: list[SampleRecord] = []
        buffer.sample_records = records
        try:
            samples = buffer.sample(batch_size, env=normalizer)
        finally:
            buffer.sample_records = None
        record = next((record for record in reversed(records) if _has_same_rows(samples, record)), None)

        # An override that builds new samples from SB3's five required fields drops the n-step discounts.
        lacks_discounts = buffer.n_steps > 1 and getattr(samples, "discounts", None) is None
        requirements = {
            "prioritized_replay=True": buffer.priorities is not None and not (record and record.is_drawn),
            "action masks": buffer.illegal_action_bits is not None and record is None,
            "n_steps > 1 and no discounts in its result": lacks_discounts and record is None,
        }
        if unmet := [feature for feature, is_unmet in requirements.items() if is_unmet]:
            raise ValueError(
                f"With {' and '.join(unmet)}, {type(buffer).__name__}.sample() must return the rows of one "
                "super().sample() call, in their order and with their actions. It may change the other fields."
            )
        if record is None:
            return self._convert_samples(samples, buffer.gamma)
        if lacks_discounts:
            fields = {name: getattr(samples, name) for name in record.samples._fields if name != "discounts"}
            samples = record.samples._replace(**fields)
        batch = self._convert_samples(samples, buffer.gamma)
        return self._add_weights_and_masks(batch, record.indices, record.transitions.last_indices, beta)

    def update_priorities(self, indices: np.ndarray, td_errors: th.Tensor) -> None:
        self.buffer.update_priorities(indices, td_errors.numpy())

    def add_action_masks(self, action_masks: np.ndarray, next_action_masks: np.ndarray) -> None:
        self.buffer.add_action_masks(action_masks, next_action_masks)

    def end_episodes(self) -> None:
        self.buffer.end_episodes()

    def set_frame_device(self, device: th.device | None) -> None:
        self.buffer.frame_device = device

    def set_rng(self, rng: np.random.Generator) -> None:
        self.buffer.rng = rng

    def check_memory(self, stack_size: int) -> None:
        self.buffer.check_memory(stack_size)


def _has_same_rows(samples: Samples, record: SampleRecord) -> bool:
    """Whether row ``i`` of ``samples`` derives from the transition at ``record.indices[i]``."""
    # `record.transitions.actions` is a separate copy, so it also reveals rows that were overwritten in place.
    if not np.array_equal(samples.actions.cpu().numpy().ravel(), record.transitions.actions):
        return False
    # Equal actions alone could be a coincidence.
    leaves, recorded_leaves = get_leaves(samples.observations), get_leaves(record.samples.observations)
    return samples.actions is record.samples.actions or all(
        th.equal(leaf, recorded_leaf.to(leaf)) for leaf, recorded_leaf in zip(leaves, recorded_leaves, strict=False)
    )


def adapt_buffer(buffer: ReplayBuffer) -> ReplayAdapter:
    return CompactReplayAdapter(buffer) if is_compact_buffer(buffer) else ReplayAdapter(buffer)
