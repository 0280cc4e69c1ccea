import math

import numpy as np
import pytest
import torch as th
from scipy import special, stats

from sb3_dueling.losses import (
    compute_advantage_variance,
    compute_histogram_loss,
    compute_illegal_action_loss,
    compute_td_loss,
    compute_td_targets,
)

ONLINE = th.tensor([[1.0, 3.0], [5.0, 0.0], [0.0, 1.0]])
TARGET = th.tensor([[10.0, 4.0], [2.0, 8.0], [7.0, 7.0]])
RETURNS, DISCOUNTS = th.tensor([1.0, -1.0, 2.0]), th.tensor([0.5, 0.25, 0.0])
MASKS = th.tensor([[True, False], [True, True], [False, True]])


def test_online_network_selects_and_target_network_evaluates():
    assert compute_td_targets(RETURNS, DISCOUNTS, ONLINE, TARGET).tolist() == [3.0, -0.5, 2.0]


def test_target_network_as_selector_gives_dqn_targets():
    assert compute_td_targets(RETURNS, DISCOUNTS, TARGET, TARGET).tolist() == [6.0, 1.0, 2.0]


def test_targets_select_only_legal_actions():
    assert compute_td_targets(RETURNS, DISCOUNTS, ONLINE, TARGET, MASKS).tolist() == [6.0, -0.5, 2.0]


def test_terminal_target_ignores_infinite_values():
    q_values = th.full((1, 2), -math.inf)
    assert compute_td_targets(th.ones(1), th.zeros(1), q_values, q_values).tolist() == [1]


@pytest.mark.parametrize(
    ("name", "weights", "expected"),
    [("huber", None, 1.3125), ("mse", None, 4.625), ("huber", [1.0, 0.5], 0.6875), ("mse", [1.0, 0.5], 2.375)],
)
def test_td_loss_matches_worked_numbers(name, weights, expected):
    targets = th.tensor([0.5, -3.0])
    loss, errors = compute_td_loss(ONLINE[:2], th.tensor([0, 1]), targets, name, weights and th.tensor(weights))
    assert (loss, errors.tolist()) == (expected, [0.5, 3.0])


def test_advantage_variance_matches_worked_numbers():
    assert compute_advantage_variance(ONLINE + 7) == pytest.approx((1 + 6.25 + 0.25) / 3)


def test_advantage_variance_counts_only_legal_actions():
    assert compute_advantage_variance(ONLINE, MASKS) == pytest.approx(6.25 / 3)
    assert compute_advantage_variance(ONLINE.masked_fill(~MASKS, -math.inf)) == pytest.approx(6.25 / 3)


def test_illegal_action_loss_lowers_only_illegal_values_within_margin():
    q_values = ONLINE.clone().requires_grad_()
    loss = compute_illegal_action_loss(q_values, MASKS)
    loss.backward()
    # Row 0's illegal value is 3 above the limit of 1 - 1. Row 2's is at the limit.
    assert (loss, q_values.grad.flatten().tolist()) == (9 / 6, [0, 1, 0, 0, 0, 0])


@pytest.mark.parametrize(("other_legal_value", "expected"), [(2.0, 4 / 3), (-math.inf, 0)])
def test_illegal_action_loss_uses_lowest_finite_legal_value(other_legal_value, expected):
    q_values, masks = th.tensor([[9.0, other_legal_value, 3.0]]), th.tensor([[True, True, False]])
    assert compute_illegal_action_loss(q_values, masks) == pytest.approx(expected)


def test_histogram_loss_is_cross_entropy_against_truncated_gaussian():
    logits = th.randn(3, 2, 8, generator=th.Generator().manual_seed(0))
    actions, targets, weights, edges = [1, 0, 1], [0.3, -1.9, 50.0], [1.0, 0.5, 2.0], np.linspace(-2, 2, 9)
    expected, deviation = [], 0.75 * 0.5
    for row, mean in enumerate(np.clip(targets, -2, 2)):
        gaussian = stats.truncnorm((-2 - mean) / deviation, (2 - mean) / deviation, mean, deviation)
        expected.append(-np.diff(gaussian.cdf(edges)) @ special.log_softmax(logits[row, actions[row]].numpy()))
    loss = compute_histogram_loss(logits, *map(th.tensor, (actions, targets, edges.tolist(), weights)))
    assert loss.item() == pytest.approx(np.dot(expected, weights) / 3, rel=1e-5)
