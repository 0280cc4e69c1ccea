import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_dueling.replay.samplers import ERROR_FLOOR, Priorities, SumTree


@given(size=st.sampled_from([1, 7, 1024, 1025, 40_000]), seed=st.integers(0, 1000))
def test_tree_matches_flat_cumulative_sum(size, seed):
    rng, tree, flat = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for _ in range(5):
        indices = rng.integers(size, size=20)
        flat[indices] = weights = 10 ** rng.uniform(-3, 3, 20)
        tree.set_weights(indices, weights)
        quantiles = np.append(rng.random(50), [0, np.nextafter(1, 0)])
        expected = np.searchsorted(flat.cumsum(), quantiles * flat.sum() * (1 - 1e-12), side="right")
        assert tree.find_indices(quantiles).tolist() == expected.tolist()


@pytest.mark.parametrize(("exponent", "shares"), [(0.5, [1, 2, 3, 4]), (1, [1, 4, 9, 16]), (0, [1, 1, 1, 1])])
def test_frequencies_follow_priorities_and_weights_correct_them(exponent, shares):
    priorities, rng, stored_indices = Priorities(5000, exponent), np.random.default_rng(0), np.array([0, 31, 32, 4999])
    priorities.update(stored_indices, np.array([1, -4, 9, 16]) - ERROR_FLOOR * np.array([1, -1, 1, 1]))
    drawn = np.concatenate([priorities.sample_indices(5, rng) for _ in range(2000)])
    assert [np.mean(drawn == index) for index in stored_indices] == pytest.approx(
        np.divide(shares, sum(shares)), abs=0.015
    )
    indices = priorities.sample_indices(60, rng)
    weights = priorities.compute_weights(indices, 0.5)
    assert weights == pytest.approx(np.array(shares)[stored_indices.searchsorted(indices)] ** -0.5)


def test_new_transition_has_highest_priority_so_far():
    priorities = Priorities(4, 0.5)
    priorities.update(np.array([0, 1]), np.array([-5.0, 2.0]))
    priorities.add(np.array([2]))
    assert priorities.errors.tolist() == [5, 2, 5, 0]


def test_non_finite_td_error_keeps_priority():
    priorities = Priorities(3, 1.0)
    priorities.add(np.arange(3))
    priorities.update(np.arange(3), np.array([np.nan, 2.0, np.inf]))
    assert (priorities.errors.tolist(), priorities.largest_error) == ([1, 2, 1], 2)
