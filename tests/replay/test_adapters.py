import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from replay_helpers import SPACES, fill_buffer, make_buffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_dueling.replay import CompactReplayBuffer
from sb3_dueling.replay.adapters import adapt_buffer

ONE_HOT = np.eye(9, dtype=bool)


def sample_batch(buffer, n_steps=1, batch_size=32):
    return adapt_buffer(buffer).sample(batch_size, None, 0.5, n_steps, 1.0)


def add_counter_steps(buffer, steps, with_masks=False):
    """Step ``i`` observes ``i``, takes action ``i - 2``, earns ``i + 1``, and terminates if ``i`` is 2."""
    for step in steps:
        buffer.add([[step]], [[step + 1]], np.array([step - 2]), step + 1, step == 2, [{}])
        if with_masks:
            adapt_buffer(buffer).add_action_masks(ONE_HOT[None, step], ONE_HOT[None, step + 1])
    return buffer


def make_counter_buffer(size=8, **options):
    return make_buffer(spaces.Box(0, 9, (1,)), size, 1, **options)


def get_steps(batch):
    return batch.observations.long().ravel().numpy()


@pytest.mark.parametrize(
    ("buffer_class", "n_steps", "returns", "discounts", "next_observations"),
    [
        (ReplayBuffer, 1, [1, 2, 3, 4], [0.5, 0.5, 0, 0.5], [1, 2, 3, 4]),
        (CompactReplayBuffer, 1, [1, 2, 3, 4], [0.5, 0.5, 0, 0.5], [1, 2, 3, 4]),
        (CompactReplayBuffer, 2, [2, 3.5, 3, 4], [0.25, 0, 0, 0.5], [2, 3, 3, 4]),
    ],
)
def test_batch_matches_worked_numbers(buffer_class, n_steps, returns, discounts, next_observations):
    buffer = add_counter_steps(make_counter_buffer(buffer_class=buffer_class), range(4))
    batch = sample_batch(buffer, n_steps)
    steps = get_steps(batch)
    th.testing.assert_close(batch.actions, th.tensor(steps))
    th.testing.assert_close(batch.returns, th.tensor(returns).float()[steps])
    th.testing.assert_close(batch.discounts, th.tensor(discounts)[steps])
    th.testing.assert_close(batch.next_observations.ravel(), th.tensor(next_observations).float()[steps])
    assert batch[5:] == (None,) * 5
    assert adapt_buffer(buffer).stores_action_masks == (buffer_class is CompactReplayBuffer)


def test_importance_weights_follow_updated_priorities():
    buffer = add_counter_steps(make_counter_buffer(priority_exponent=1.0), range(3))
    adapt_buffer(buffer).update_priorities(np.arange(3), th.tensor([1.0, -2.0, 4.0]))
    batch = sample_batch(buffer)
    assert batch.indices.tolist() == get_steps(batch).tolist()
    th.testing.assert_close(batch.weights, th.tensor([1, 0.5, 0.25])[batch.indices], atol=1e-3, rtol=0)


def test_masks_belong_to_first_and_last_observation_of_window():
    batch = sample_batch(add_counter_steps(make_counter_buffer(), range(8), with_masks=True), n_steps=2)
    np.testing.assert_array_equal(batch.action_masks, ONE_HOT[get_steps(batch)], strict=True)
    np.testing.assert_array_equal(batch.next_action_masks, ONE_HOT[[2, 3, 3, 5, 6, 7, 8, 8]][get_steps(batch)])


def test_transitions_without_masks_have_only_legal_actions():
    buffer = add_counter_steps(make_counter_buffer(size=4), range(2), with_masks=True)
    add_counter_steps(add_counter_steps(buffer, [2]), [3], with_masks=True)
    batch = sample_batch(add_counter_steps(buffer, [4]))
    assert batch.action_masks.sum(dim=1).tolist() == np.array([0, 1, 9, 1, 9])[get_steps(batch)].tolist()


def test_masks_of_dropped_step_are_ignored():
    buffer = add_counter_steps(make_counter_buffer(), [0], with_masks=True)
    adapt_buffer(buffer).add_action_masks(ONE_HOT[None, 5], ONE_HOT[None, 6])
    np.testing.assert_array_equal(sample_batch(buffer, batch_size=1).action_masks, ONE_HOT[:1])


def test_masks_raise_if_add_stores_several_steps():
    class RepeatingBuffer(CompactReplayBuffer):
        def add(self, *arguments):
            super().add(*arguments)
            super().add(*arguments)

    with pytest.raises(ValueError, match=r"RepeatingBuffer\.add\(\) must store at most one step"):
        add_counter_steps(make_counter_buffer(buffer_class=RepeatingBuffer), range(2), with_masks=True)


def test_masks_of_wrong_shape_raise():
    with pytest.raises(ValueError, match=r"must have shape \(1, 9\)"):
        adapt_buffer(add_counter_steps(make_counter_buffer(), [0])).add_action_masks(ONE_HOT[0], ONE_HOT[0])


def double_rewards(samples):
    return samples._replace(rewards=2 * samples.rewards)


def double_rewards_without_discounts(samples):
    return type(samples)(*double_rewards(samples)[:5])


def override_method(buffer, name, transform, in_subclass=True):
    def call_and_transform(*arguments, **options):
        return transform(getattr(CompactReplayBuffer, name)(buffer, *arguments, **options))

    if in_subclass:
        buffer.__class__ = type("CustomBuffer", (CompactReplayBuffer,), {name: staticmethod(call_and_transform)})
    else:
        setattr(buffer, name, call_and_transform)
    return buffer


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    ("name", "transform", "in_subclass"),
    [
        ("sample", double_rewards, True),
        ("sample", double_rewards, False),
        ("sample", double_rewards_without_discounts, True),
        ("sample", lambda samples: double_rewards(samples)._replace(actions=samples.actions.clone()), True),
        ("_get_samples", double_rewards, True),
        ("transitions", double_rewards, True),
    ],
)
def test_override_is_honored_with_weights_masks_and_discounts(space, name, transform, in_subclass):
    buffer, plain_buffer = (fill_buffer(make_buffer(space, priority_exponent=0.5), 25, True) for _ in range(2))
    actual, expected = (
        sample_batch(override_method(buffer, name, transform, in_subclass), 3),
        sample_batch(plain_buffer, 3),
    )
    th.testing.assert_close(actual._asdict(), expected._replace(returns=2 * expected.returns)._asdict())


def test_override_of_to_torch_is_honored():
    buffer, plain_buffer = (fill_buffer(make_buffer("vector"), 9) for _ in range(2))
    actual, expected = sample_batch(override_method(buffer, "to_torch", th.floor)), sample_batch(plain_buffer)
    th.testing.assert_close(actual[:3], [expected.observations.floor(), expected.actions, expected.returns.floor()])


def reverse_rows(samples):
    return ReplayBufferSamples(*(field.flip(0) for field in samples[:5]))


def reverse_rows_in_place(samples):
    return ReplayBufferSamples(*(field.copy_(field.flip(0)) for field in samples[:5]))


@pytest.mark.parametrize("transform", [reverse_rows, reverse_rows_in_place])
@pytest.mark.parametrize(
    ("options", "with_masks", "n_steps", "message"),
    [({"priority_exponent": 0.5}, False, 1, "prioritized_replay"), ({}, True, 1, "masks"), ({}, False, 2, "n_steps")],
)
def test_override_that_changes_rows_raises_if_rows_matter(transform, options, with_masks, n_steps, message):
    buffer = override_method(fill_buffer(make_buffer("vector", **options), 9, with_masks), "sample", transform)
    with pytest.raises(ValueError, match=rf"{message}.*CustomBuffer.sample\(\)"):
        sample_batch(buffer, n_steps)


def test_override_that_changes_rows_is_honored_with_uniform_replay():
    buffer, plain_buffer = (fill_buffer(make_buffer("vector"), 9) for _ in range(2))
    actual, expected = sample_batch(override_method(buffer, "sample", reverse_rows)), sample_batch(plain_buffer)
    th.testing.assert_close(actual[:5], [field.flip(0) for field in expected[:5]])


def test_override_that_selects_positions_keeps_masks_but_not_priorities():
    class NewestBuffer(CompactReplayBuffer):
        def sample(self, batch_size, env=None):
            return self._get_samples(np.full(batch_size, self.pos - 1), env)

    buffer = add_counter_steps(make_counter_buffer(buffer_class=NewestBuffer), range(5), with_masks=True)
    np.testing.assert_array_equal(sample_batch(buffer).action_masks, ONE_HOT[[4] * 32])
    buffer = add_counter_steps(make_counter_buffer(buffer_class=NewestBuffer, priority_exponent=0.5), range(5))
    with pytest.raises(ValueError, match="prioritized_replay"):
        sample_batch(buffer)
