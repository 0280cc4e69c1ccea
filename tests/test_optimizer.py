import math
import subprocess
import sys
from copy import deepcopy

import pytest
import torch as th
from helpers import make_model

from sb3_dueling.optimizer import flush_denormal_moments, step_optimizer


def step_with_gradient(network, optimizer, inputs, max_norm):
    gradients = th.autograd.grad(network(inputs).square().sum(), list(network.parameters()))
    step_optimizer(optimizer, gradients, th.nn.utils.get_total_norm(gradients), max_norm)


@pytest.mark.parametrize("max_norm", [5, math.inf])
@pytest.mark.parametrize("fused", [True, False])
def test_step_matches_torch_clipping_and_adam(fused, max_norm):
    network, inputs = th.nn.Linear(30, 20), th.randn(8, 30)
    reference = deepcopy(network)
    optimizer = th.optim.Adam(network.parameters(), eps=0.1, weight_decay=0.1, fused=fused)
    reference_optimizer = th.optim.Adam(reference.parameters(), eps=0.1, weight_decay=0.1)
    for _ in range(4):
        step_with_gradient(network, optimizer, inputs, max_norm)
        reference_optimizer.zero_grad()
        reference(inputs).square().sum().backward()
        th.nn.utils.clip_grad_norm_(reference.parameters(), max_norm)
        reference_optimizer.step()
    th.testing.assert_close(network.state_dict(), reference.state_dict())


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("fused", [True, False])
def test_non_finite_gradient_does_not_reach_weights(fused, value):
    network = th.nn.Linear(3, 2)
    expected = deepcopy(network.state_dict())
    step_with_gradient(network, th.optim.Adam(network.parameters(), fused=fused), th.full((1, 3), value), 10)
    th.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)


def test_flush_zeroes_only_negligible_moments():
    parameter = th.nn.Parameter(th.zeros(2))
    optimizer = th.optim.Adam([parameter])
    optimizer.state[parameter]["exp_avg"] = moments = th.tensor([1e-35, 2.0**-60])
    flush_denormal_moments(optimizer)
    assert moments.tolist() == [0, 2.0**-60]


def test_step_hook_sees_each_clipped_gradient():
    model, norms = make_model(max_grad_norm=0.01), []
    model.policy.optimizer.register_step_pre_hook(
        lambda *_: norms.append(th.nn.utils.get_total_norm([weight.grad for weight in model.q_net.parameters()]).item())
    )
    model.learn(60)
    assert norms == pytest.approx([0.01] * 10, rel=1e-3)


def test_first_model_does_not_import_triton():
    """By then an env may have opened a window."""
    program = """
import sys, sb3_dueling
earlier_modules = set(sys.modules)
sb3_dueling.DuelingDoubleDQN("MlpPolicy", "CartPole-v1")
print("triton" in sys.modules.keys() - earlier_modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
