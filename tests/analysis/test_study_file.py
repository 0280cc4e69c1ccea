import codecs
import zlib
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sb3_dueling.analysis.study.study_file import read_study_file

SAMPLE = """\
base: &base
  learning_rate: 1e-4  # a comment
  policy_kwargs: {net_arch: [64, 64], dueling: false}
longer:
  <<: *base
  train_freq: [4, transition]
  loss: "mse"
zoo: {algo: dqn, buffer_size: !!float 2e4}
grid: {n_steps: [1, 3]}
"""
TOKENS = [
    *"[]{}:,-?#|>'\"\\\t\n\r\0 %@=~_",
    *[
        "\n  ",
        "&a ",
        "*a",
        "*base",
        "<<: ",
        "---\n",
        "%YAML 1.3\n---\n",
        "%YAML 1.1\n---\n",
        "0x",
        "0o",
        "1e999",
        ".nan",
    ],
    *["!!int ", "!!float ", "!!bool ", "!!set ", "!!map ", "!!seq ", "!!binary ", "!!python/name:a ", "! ", "!%ff "],
    *['"\\UFFFFFFFF"', '"\\ud800"', "2024-13-45", "algo: ", "dqn", "null", "9" * 5000, "\ufeff", "\x85", "é"],
]
fuzz_settings = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(content):
    Path("study.yml").write_bytes(content.encode() if isinstance(content, str) else content)
    return {name: overrides for grid in read_study_file("study.yml").values() for name, overrides in grid.items()}


def make_alias_bomb(level_format, level_count=9):
    levels = [f"    a{level}: &a{level} " + level_format % ", ".join([f"*a{level - 1}"] * 9) for level in range(1, 10)]
    return "\n".join(["bomb:", "  env_kwargs:", "    a0: &a0 {x: 1}", *levels[:level_count]])


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")]
)
def test_encodings_and_line_endings(encode):
    base = {"learning_rate": 0.0001, "policy_kwargs": {"net_arch": [64, 64], "dueling": False}}
    assert read(encode(SAMPLE.replace("\n", "\r\n"))) == {
        "base": base,
        "longer": base | {"train_freq": [4, "transition"], "loss": "mse"},
        "zoo": {"algo": "dqn", "buffer_size": 20_000},
        "grid-n_steps_1": {"n_steps": 1},
        "grid-n_steps_3": {"n_steps": 3},
    }


@pytest.mark.parametrize(
    "text",
    [
        "train_freq: [4, transition]",
        "policy_kwargs: {net_arch: [64, 64]}",
        "policy_kwargs: {net_arch: []}",
        "policy_kwargs: {optimizer_kwargs: {betas: [0.9, 0.99]}}",
        "callback: [a.First, {a.Second: {sizes: [[1], [2]]}}]",
        "env_wrapper: [a.First, a.Second]",
        "env_kwargs: {desc: [SF, HG], goals: [[0, 1], [2, 3]], n_steps: [1, 2]}",
        "replay_buffer_kwargs: {sizes: [1, 2]}",
    ],
)
def test_list_that_is_a_value_is_not_expanded(text):
    assert read(f"a: {{{text}}}") == {"a": yaml.safe_load(text)}


@pytest.mark.parametrize(
    ("name", "values", "labels"),
    [
        ("learning_rate", "[1.0e-3, lin_1e-4]", ["1.0e-3", "lin_1e-4"]),
        ("double_q", "[true, false]", ["true", "false"]),
        ("algo", "[dqn, qrdqn]", ["dqn", "qrdqn"]),
        ("train_freq", "[4, 8]", ["4", "8"]),
        ("train_freq", "[4, [8, transition]]", ["4", "8_transition"]),
        ("callback", "[[], [a.First, a.Second]]", ["none", "a.First_a.Second"]),
        ("env_kwargs", "[{size: 4}, {size: 8}]", ["size_4", "size_8"]),
        ("env_kwargs", "[{path: ../up}]", [f"{zlib.crc32(b'path_../up'):08x}"]),
    ],
)
def test_list_of_values_expands(name, values, labels):
    expected = {f"a-{name}_{label}": {name: value} for label, value in zip(labels, yaml.safe_load(values), strict=True)}
    assert read(f"a: {{{name}: {values}}}") == expected


def test_lists_expand_to_their_product():
    variants = read("a: {n_steps: [1, 3], tau: 1, policy_kwargs: {net_arch: [[8], [8, 4]], layer_norm: [on]}}")
    assert variants == {
        f"a-n_steps_{n_steps}-net_arch_{label}-layer_norm_on": {
            "n_steps": n_steps,
            "tau": 1,
            "policy_kwargs": {"net_arch": net_arch, "layer_norm": True},
        }
        for n_steps in (1, 3)
        for label, net_arch in (("8", [8]), ("8x4", [8, 4]))
    }


def test_variant_names_keep_their_spelling():
    names = ["1.1", "1.10", "on", "off", "true", "null", "010", "1e3", "2024-01-01"]
    assert list(read("".join(f"{name}:\n" for name in names))) == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("buffer_size: 1e5", {"buffer_size": 100_000}),
        ("buffer_size: 1.5E+4", {"buffer_size": 15_000}),
        ("batch_size: 32.0", {"batch_size": 32}),
        ("batch_size: '32'", {"batch_size": 32}),
        ("n_steps: 010", {"n_steps": 10}),
        ("gamma: '0.5'", {"gamma": 0.5}),
        ("learning_rate: '1e-4'", {"learning_rate": 0.0001}),
        ("learning_rate: lin_1e-4", {"learning_rate": "lin_1e-4"}),
        ("double_q: off", {"double_q": False}),
        ("double_q: 'False'", {"double_q": False}),
        ("prioritized_replay: Yes", {"prioritized_replay": True}),
        ("normalize: 'False'", {"normalize": False}),
        ("exploration_steps: None", {"exploration_steps": None}),
        ("policy_kwargs: {dueling: 'false'}", {"policy_kwargs": {"dueling": False}}),
        ("policy_kwargs: {net_arch: [1e2]}", {"policy_kwargs": {"net_arch": [100]}}),
        ("env_kwargs: {mode: 'off', price: 2.0}", {"env_kwargs": {"mode": "off", "price": 2.0}}),
        ("algo: ppo, use_sde: 'no', n_epochs: 1e1", {"algo": "ppo", "use_sde": False, "n_epochs": 10}),
    ],
)
def test_value_gets_type_of_its_parameter(text, expected):
    # By repr, because 1 == 1.0 == True.
    assert repr(read(f"custom: {{{text}}}")["custom"]) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {}\na: {}", "line 2: duplicate key 'a', first given on line 1"),
        ("a: &a {}\nb:\n  <<: *a\n  tau: 1\n  tau: 0", "line 5: duplicate key 'tau'"),
        ("a:\nA:", "line 2: A and a differ only in case"),
        ("a:\n  n_step: 1", "line 2: 'n_step' is not a hyperparameter of dueling_ddqn; did you mean n_steps"),
        ("a:\n  algo: dqn\n  double_q: true", "line 3: 'double_q' is not a hyperparameter of dqn"),
        ("a: {seed: 1}", "line 1: 'seed' is not a hyperparameter"),
        ("a:\nn_steps: 1", "line 2: the hyperparameter n_steps must be indented"),
        ("a:\n  n_steps: 1.5", "line 2: n_steps must be an integer, got 1.5"),
        ("a:\n  n_steps:", "line \\d: n_steps must be an integer, got None"),
        ("a:\n  n_steps: true", "line 2: n_steps must be an integer, got True"),
        ("a:\n  gamma: 0,99", "line 2: gamma must be a number, got '0,99'"),
        ("a:\n  learning_rate: 0,001", "line 2: learning_rate must be a number or a schedule"),
        ("a: {buffer_size: 100,000}", "line 1: '000' is not a hyperparameter"),
        ("a:\n  env_kwargs: {is_slippery: off}", "line 2: is_slippery has the ambiguous value 'off'"),
        ("a:\n  env_kwargs: {is_slippery: 'false'}", "line 2: is_slippery has the ambiguous value 'false'"),
        ("../up: {}", "line 1: the variant '../up' names a directory"),
        ("a: {algo: dnq}", "line 1: the zoo has no algorithm 'dnq'; did you mean dqn"),
        ("dqn: {double_q: true}", "line 1: dqn is the built-in variant"),
        ("ddqn: {policy_kwargs: {dueling: true}}", "line 1: ddqn is the built-in variant"),
        ("dueling_ddqn: {algo: dqn}", "line 1: dueling_ddqn is the built-in variant"),
        ("a:\nn_steps: [1, 3]", "line 2: the hyperparameter n_steps must be indented"),
        ("a:\n  n_steps: []", "line 2: the list of values for n_steps is empty"),
        ("a:\n  n_steps:\n  - 1\n  - x", "line 4: n_steps must be an integer, got 'x'"),
        ("a: {n_steps: [1, 1]}", "line 1: two variants are named a-n_steps_1"),
        ("a: {n_steps: [1]}\na-n_steps_1:", "line 2: two variants are named a-n_steps_1"),
        ("dqn: {double_q: [false, true]}", "line 1: dqn is the built-in variant"),
        ("a: {algo: [dqn, ppo], tau: 1}", "line 1: 'tau' is not a hyperparameter of ppo"),
        ("a: {tau: &v [1,2,3,4,5,6], n_steps: *v, gamma: *v, n_envs: *v}", "line 1: .* more than 1,000 variants"),
        ("- a", "line 1: expected a mapping"),
        ("a: [\nb: 1", "line 2: invalid YAML: .* on line 1"),
        ("a:\n\tn_steps: 1", "line 2: invalid YAML"),
        ("a:\n  algo:\xa0dqn", "line 2: .* contains a no-break space"),
        ("a: x\n%YAML 1.3\n---\nb", "(line \\d: invalid|is not valid) YAML"),
        ("# nothing", "defines no variant"),
    ],
)
def test_error_names_file_and_line(text, message):
    with pytest.raises(ValueError, match=f"^study.yml,? {message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("a:\n" + "#" * 65_536, "larger than the limit of 65,536 bytes", id="size"),
        pytest.param(make_alias_bomb("[%s]"), "aliases expand", id="alias bomb"),
        pytest.param(make_alias_bomb("{<<: [%s]}", 6), "aliases expand", id="merge bomb"),
        pytest.param(f"a: {{callback: [&s {'x' * 30_000}{', *s' * 5000}]}}", "aliases expand", id="string bomb"),
        pytest.param("a: &a {env_kwargs: *a}", "deeper than 20 levels", id="cycle"),
        pytest.param("a: " + "[" * 60_000, "deeper than 20 levels", id="nesting"),
        pytest.param("a: {n_steps: 0x" + "f" * 9000 + "}", "does not fit in 64 bits", id="integer"),
    ],
)
def test_limits(text, message):
    with pytest.raises(ValueError, match=f"^study.yml.*{message}"):
        read(text)


def assert_read_or_rejected(content):
    try:
        variants = read(content)
    except ValueError as error:
        assert str(error).startswith("study.yml")
    else:
        # The runs receive their settings through this round trip. NaN equals itself only as text.
        assert yaml.safe_dump(yaml.safe_load(yaml.safe_dump(variants))) == yaml.safe_dump(variants)
        assert variants and all(isinstance(overrides, dict) for overrides in variants.values())


@fuzz_settings
@given(st.lists(st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 8), st.sampled_from(TOKENS)), max_size=3))
def test_edited_file_is_read_or_raises_value_error(edits):
    text = SAMPLE
    for start, length, token in edits:
        text = text[:start] + token + text[start + length :]
    assert_read_or_rejected(text)


@pytest.mark.filterwarnings("ignore::ruamel.yaml.error.ReusedAnchorWarning")
@fuzz_settings
@given(st.binary(max_size=40) | st.lists(st.sampled_from(TOKENS), max_size=6).map("a: {callback: ".join))
@example(b"\xff\xfea")
def test_arbitrary_bytes_are_read_or_raise_value_error(content):
    assert_read_or_rejected(content)


@settings(fuzz_settings, max_examples=60)
@given(
    st.dictionaries(
        st.from_regex(r"v[a-z0-9_.]{0,8}", fullmatch=True),
        st.fixed_dictionaries(
            {},
            optional={
                "buffer_size": st.integers(1, 10**9),
                "gamma": st.floats(0, 1),
                "double_q": st.booleans(),
                "policy_kwargs": st.fixed_dictionaries({"net_arch": st.lists(st.integers(1, 999), max_size=3)}),
            },
        ),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
)
def test_file_written_by_pyyaml_reads_back(variants, flow_style):
    assert read(yaml.safe_dump(variants, default_flow_style=flow_style)) == variants
