import numpy as np
import pytest
import torch as th
from torch.nn import functional as F

from sb3_dueling.kernels import recording
from sb3_dueling.kernels.graphs import GraphCache
from sb3_dueling.kernels.numpy_operators import TRANSLATORS


def apply_every_translated_operator(left, right):
    left = left.clone().requires_grad_()
    hidden = F.linear(left, right, right[:, 0]).relu() @ right
    columns = (right > 0).long().argmax(1, keepdim=True)
    loss = F.smooth_l1_loss(hidden.gather(1, columns), right[:, :1], reduction="none").mean() + hidden.mean(1).sum()
    (gradient,) = th.autograd.grad(loss, left)
    leaf, left = left, left.detach()
    lists = [left.clone(), right.clone()]
    th._foreach_add_(lists, 1)
    th._foreach_sub_(lists, [right, left])
    return [
        gradient,
        th.where(~(left < 0), left, 2.0) * 3 - right / 2,
        th.where(left == 0.5, 1, left.abs().sqrt().clamp(0.2, 0.9)),
        left.clamp(-right.abs(), right.abs()),
        th.cat([left.amax(0), left.amin(1), left.sum(0), th.zeros(2)]).add_(1),
        th.add(left, right, alpha=2),
        th.addmm(left, left, right, beta=0.5),
        th.stack([left.double().sum().float(), right.mean()]),
        th.zeros(4, 4).scatter_(1, columns, 1.0),
        (columns + 1) / 2,
        th.nn.utils.get_total_norm([left, right]),
        th.ops.aten.mul.Scalar(left, 2),
        F.conv2d(th.stack([left, right]).view(2, 1, 4, 4), right.view(4, 1, 2, 2), left[0], (2, 1)).relu_(),
        left.round().sub_(right).mul_(right),
        th.cat([left] * 200) @ th.cat([right] * 200, 1),
        th.nn.utils.get_total_norm([th.cat([left] * 1000)]),
        *lists,
        *th.autograd.grad(F.mse_loss(leaf, right, reduction="none"), leaf, right.sin()),
        (left > 0) & (right > 0),
        th.ops.aten.div.Scalar(left, 3),
        th.ones(4).add_(left[0]) + th.ones(4) * 2,
        left.T.sum(1) + left.view(2, 2, 4).mean(0),
    ]


def test_replay_matches_torch_for_every_translated_operator(monkeypatch):
    operators, translate_call = set(), recording._translate_call
    monkeypatch.setattr(recording, "_translate_call", lambda *args: operators.add(args[0]) or translate_call(*args))
    graphs = GraphCache(th.device("cpu"))
    for arrays in np.random.default_rng(0).normal(size=(12, 2, 4, 4)).astype(np.float32):
        expected = apply_every_translated_operator(*map(th.from_numpy, arrays))
        th.testing.assert_close(graphs.run(apply_every_translated_operator, arrays), expected, atol=1e-5, rtol=1e-5)
    assert TRANSLATORS.keys() - operators == set()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_replay_reads_new_inputs_and_freezes_python_numbers(device):
    graphs = GraphCache(th.device(device))
    results = [graphs.run(lambda x, step=step: x + step, [np.float32([10 * step])]).item() for step in range(6)]
    assert results == [0, 11, 22, 33, 43, 53]


@pytest.mark.parametrize("function", [lambda x: x * x.item(), lambda x: x[x > 0] * x], ids=["item", "dynamic shape"])
def test_function_with_host_read_is_not_replayed(function):
    graphs = GraphCache(th.device("cpu"))
    assert [graphs.run(function, [np.float32([step])]).item() for step in range(1, 8)] == [1, 4, 9, 16, 25, 36, 49]


def test_graph_captured_in_inference_mode_replays_outside_it():
    graphs = GraphCache(th.device("cpu"))
    with th.inference_mode():
        for _ in range(5):
            graphs.run(th.sin, [np.ones(1)])
    assert graphs.run(th.sin, [np.zeros(1)]).item() == 0
