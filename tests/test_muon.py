from copy import deepcopy

import pytest
import torch as th
from helpers import flatten_parameters, make_model
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.muon import Muon, group_parameters, orthogonalize_matrix

MUON = {"optimizer_class": "muon"}


def orthogonalize_by_svd(matrix):
    """The iteration's polynomial, applied five times to each singular value."""
    left, values, right = th.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-8, 1, 1e8]))
def test_orthogonalization_matches_svd(row_count, column_count, rank, scale):
    th.manual_seed(0)
    matrix = th.randn(row_count, rank) @ th.randn(rank, column_count) * scale
    th.testing.assert_close(orthogonalize_matrix(matrix), orthogonalize_by_svd(matrix), atol=2e-3, rtol=0)


def test_zero_gradient_has_zero_direction():
    assert not orthogonalize_matrix(th.zeros(3, 5)).any()


def take_steps(optimizer, parameter, shape):
    th.manual_seed(1)
    for _ in range(4):
        parameter.grad = th.randn(shape).view(parameter.shape)
        optimizer.step()
    return parameter.detach().view(shape)


@pytest.mark.parametrize("shape", [(6, 2, 3, 3), (20, 5)])
def test_hidden_weight_matches_torch_muon(shape):
    weight, expected = th.nn.Parameter(th.ones(shape)), th.nn.Parameter(th.ones(shape).flatten(1))
    optimizer = Muon([{"params": [weight], "is_hidden": True}], lr=0.1, weight_decay=0.3, hidden_gain=0.2)
    reference = th.optim.Muon([expected], lr=0.1, weight_decay=0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    # The reference computes in bf16. The steps move a weight by about 0.05.
    th.testing.assert_close(
        take_steps(optimizer, weight, shape), take_steps(reference, expected, shape), atol=4e-3, rtol=0
    )


def test_other_parameter_matches_adamw():
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}
    parameter, expected = (th.nn.Parameter(th.ones(4, 3)) for _ in range(2))
    th.testing.assert_close(
        take_steps(Muon([parameter], **options), parameter, (4, 3)),
        take_steps(th.optim.AdamW([expected], **options), expected, (4, 3)),
    )


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("vector", {}, ["q_net.0", "q_net.2"]),
        ("vector", {"dueling": False, "net_arch": []}, []),
        ("vector", {"separate_streams": True, "net_arch": [8], "layer_norm": True}, ["q_net.0", "value_net.0"]),
        ("image", {}, [f"features_extractor.{name}" for name in ("cnn.0", "cnn.2", "cnn.4", "linear.0")]),
    ],
)
def test_only_hidden_weights_are_orthogonalized(kind, options, expected):
    model = make_model(kind, policy_kwargs=MUON | options)
    names = {parameter: name for name, parameter in model.q_net.named_parameters()}
    groups = {
        group["is_hidden"]: [names[each] for each in group["params"]] for group in model.policy.optimizer.param_groups
    }
    assert groups[True] == [f"{name}.weight" for name in expected]
    assert sorted(groups[True] + groups[False]) == sorted(names.values())


def test_stream_ending_in_block_has_one_output_layer():
    first, second, output = th.nn.Linear(4, 8), th.nn.Linear(8, 8), th.nn.Linear(8, 2)
    network = th.nn.ModuleDict({"q_net": th.nn.Sequential(first, th.nn.Sequential(second, th.nn.ReLU(), output))})
    (hidden_group,) = (group for group in group_parameters(network) if group["is_hidden"])
    assert list(map(id, hidden_group["params"])) == [id(first.weight), id(second.weight)]


@pytest.mark.parametrize("kind", ["vector", "image"])
def test_loaded_and_copied_models_take_same_next_update(kind):
    model = make_model(kind, policy_kwargs=MUON).learn(40)
    model.save_checkpoint("checkpoint")
    models = [deepcopy(model), DuelingDoubleDQN.load("checkpoint", device="cpu"), model]
    before = flatten_parameters(model)
    for each in models:
        each.load_replay_buffer("checkpoint.zip")
        each.set_random_seed(1)
        each.set_logger(model.logger)
        each.train(1, 8)
    for each in models[:2]:
        th.testing.assert_close(flatten_parameters(each), flatten_parameters(model), atol=1e-6, rtol=0)
    assert (flatten_parameters(model) - before).abs().max() > 1e-5


def test_policy_and_inference_files_load():
    model = make_model(policy_kwargs=MUON).learn(40)
    model.policy.save("policy.pt")
    model.save_for_inference("agent")
    for policy in (type(model.policy).load("policy.pt"), DuelingDoubleDQN.load("agent").policy):
        assert type(policy.optimizer) is Muon
        th.testing.assert_close(policy.q_net.state_dict(), model.q_net.state_dict(), check_device=False)


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        ({"optimizer_class": "adam"}, "optimizer_class must be a class or 'muon'"),
        (MUON | {"optimizer_kwargs": {"hidden_gain": -1}}, "hidden_gain must be"),
        (MUON | {"optimizer_kwargs": {"betas": (0.9, 1)}}, "betas must be"),
    ],
)
def test_invalid_setting_is_rejected(policy_kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_model(policy_kwargs=policy_kwargs)
