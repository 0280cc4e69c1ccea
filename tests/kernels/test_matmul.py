import pytest
import torch as th
from helpers import make_model
from hypothesis import given
from hypothesis import strategies as st

from sb3_dueling.kernels import matmul
from sb3_dueling.kernels.scope import FORWARD_SCOPE, ForwardScope


@pytest.mark.skipif(not matmul.HAS_ONEDNN, reason="requires oneDNN on x86")
@pytest.mark.parametrize(("row_count", "prefers_onednn"), [(32, False), (32, True), (256, True)])
@pytest.mark.parametrize("is_column_major", [False, True])
def test_onednn_linear_matches_torch(row_count, prefers_onednn, is_column_major, monkeypatch):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", prefers_onednn)
    inputs = th.randn(400, row_count).T if is_column_major else th.randn(row_count, 400)
    tensors = [tensor.requires_grad_() for tensor in (inputs, th.randn(200, 400), th.randn(200))]
    with FORWARD_SCOPE.set(ForwardScope(uses_bf16=False)):
        output, expected = matmul.apply_linear(*tensors), th.nn.functional.linear(*tensors)
    assert "_Product" in output.grad_fn.next_functions[0][0].name()
    results = [(result, *th.autograd.grad(result, tensors, expected.sin())) for result in (output, expected)]
    th.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@given(st.integers(1, 10**6))
def test_padding_adds_few_rows(row_count):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
        assert row_count <= matmul.pad_row_count(row_count) <= row_count * 1.07 + 7


def test_second_derivatives_work_outside_an_update():
    model = make_model("image").learn(40)
    weight = model.q_net.features_extractor.cnn[0].weight
    loss = model.q_net(model.replay_buffer.sample(64).observations).square().sum()
    (gradient,) = th.autograd.grad(loss, weight, create_graph=True)
    assert th.autograd.grad(gradient.square().sum(), weight)[0].any()
