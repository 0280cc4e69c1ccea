"""Runs the Python snippets of the manual, and checks its links and the API reference."""

import ast
import importlib
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from helpers import make_model
from markdown_it import MarkdownIt
from stable_baselines3 import DQN

import sb3_dueling
from sb3_dueling import DuelingDoubleDQN, analysis
from sb3_dueling.replay import CompactReplayBuffer

ROOT = Path(__file__).parents[1]
PAGES = sorted(path.relative_to(ROOT).as_posix() for pattern in ("*.md", "docs/*.md") for path in ROOT.glob(pattern))
# Just past the default learning_starts
MAX_TIMESTEPS = 108


def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_snippets(page):
    """Each is padded, so that a traceback has the page's line numbers."""
    fences = [token for token in parse_page(ROOT / page) if token.type == "fence" and token.info == "python"]
    # test_own_env_example.py runs that page's first snippet at its full length.
    return ["\n" * (token.map[0] + 1) + token.content for token in fences[page == "docs/own_env.md" :]]


def create_fragment_context():
    """What a snippet without imports may take as given."""
    model = make_model("image").learn(24)
    make_model("image", algorithm=DQN).save("dqn.zip")
    env = model.get_env()
    names = {"model": model, "env": env, "obs": env.reset(), "buffer": model.replay_buffer}
    return (
        names
        | {name: getattr(sb3_dueling, name) for name in sb3_dueling.__all__}
        | {"CompactReplayBuffer": CompactReplayBuffer}
    )


@pytest.fixture
def limit_timesteps(monkeypatch):
    for algorithm in (DuelingDoubleDQN, DQN):

        def learn(model, total_timesteps=None, *args, learn=algorithm.learn, **kwargs):
            return learn(model, min(total_timesteps or MAX_TIMESTEPS, MAX_TIMESTEPS), *args, **kwargs)

        monkeypatch.setattr(algorithm, "learn", learn)


@pytest.mark.parametrize(
    ("page", "snippet"),
    [
        pytest.param(page, snippet, id=f"{page}-{number}")
        for page in PAGES
        for number, snippet in enumerate(list_snippets(page), 1)
    ],
)
def test_snippet_runs(page, snippet, limit_timesteps, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--algo", "dueling_ddqn", "--env", "CartPole-v1"])
    statements = ast.parse(snippet).body
    assert statements
    has_imports = any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements)
    variables = {} if has_imports else create_fragment_context()
    for statement in statements:
        is_error_example = "# ValueError" in snippet.splitlines()[statement.lineno - 1]
        with pytest.raises(ValueError) if is_error_example else nullcontext():
            exec(compile(ast.Module([statement]), ROOT / page, "exec"), variables)


def list_anchors(path):
    """As GitHub derives them from the headings."""
    tokens = parse_page(path)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return [f"{slug}-{count}" if (count := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    def is_resolved(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in list_anchors(target))

    inline_tokens = [child for token in parse_page(ROOT / page) for child in token.children or ()]
    links = filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline_tokens))
    assert [link for link in links if "://" not in link and not is_resolved(link)] == []


@pytest.mark.parametrize("module_name", [sb3_dueling.__name__, analysis.__name__, "sb3_dueling.replay"])
def test_api_reference_has_every_exported_name(module_name):
    documented_names = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert set(importlib.import_module(module_name).__all__) - set(documented_names) == set()
