"""Step counts: how long a rollout is, how many updates are due, and how far a schedule has advanced."""

from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

DEFAULT_TIMESTEPS = 600_000
_DEFAULT_EXPLORATION_FRACTION = 0.1
# What a trained agent collects before it trains on a buffer that started empty
_REFILL_STEPS = 10_000
# A `train_freq` unit that counts the steps of all envs together
TRANSITION_UNIT = "transition"


def format_train_freq(train_freq: TrainFreq) -> str:
    frequency, unit = train_freq
    return f"{frequency} {getattr(unit, 'value', unit)}"


def get_rollout_length(train_freq: TrainFreq, lifetime_steps: int, n_envs: int) -> TrainFreq:
    """The steps of each env until the next update is due, in a unit that SB3 knows."""
    if train_freq.unit != TRANSITION_UNIT:
        return train_freq
    remaining_steps = train_freq.frequency - lifetime_steps % train_freq.frequency
    return TrainFreq(-(-remaining_steps // n_envs), TrainFrequencyUnit.STEP)


def count_due_updates(train_freq: TrainFreq, gradient_steps: int, start_step: int, end_step: int) -> int:
    """The updates that follow a rollout from lifetime step ``start_step`` to ``end_step``."""
    if gradient_steps < 0:
        return end_step - start_step
    if train_freq.unit != TRANSITION_UNIT:
        return gradient_steps
    return (end_step // train_freq.frequency - start_step // train_freq.frequency) * gradient_steps


def get_refill_size(lifetime_steps: int, learning_starts: float, call_timesteps: int, capacity: int) -> int:
    """Transitions to collect before the first update on an empty buffer. At least half of the call still trains."""
    return int(min(max(min(_REFILL_STEPS, lifetime_steps), learning_starts), call_timesteps // 2, capacity))


def get_decay_fraction(exploration_fraction: float | None, exploration_steps: int | None) -> float:
    """The part of the exploration schedule's length over which epsilon decays."""
    if exploration_steps is not None:
        return 1.0
    return _DEFAULT_EXPLORATION_FRACTION if exploration_fraction is None else max(exploration_fraction, 1e-12)


def get_progress_remaining(step: int, length: int) -> float:
    return 1 - step / length if step < length else 0.0


def anneal(start: float, end: float, progress_remaining: float) -> float:
    return end + (start - end) * max(progress_remaining, 0)


def anneal_geometrically(start: float, end: float, progress_remaining: float) -> float:
    weight = min(max(progress_remaining, 0), 1)
    return float(start**weight * end ** (1 - weight))
