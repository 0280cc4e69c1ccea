import sys
from unittest.mock import MagicMock

import pytest
from helpers import run_zoo_train
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback


class Failure(BaseCallback):
    def _on_step(self):
        raise RuntimeError("step failed")


@pytest.fixture
def bar_class(monkeypatch):
    monkeypatch.setattr(callbacks, "tqdm", MagicMock())
    return callbacks.tqdm


@pytest.mark.parametrize(
    ("is_terminal", "options", "bar_count"),
    [(True, [], 1), (True, ["-P"], 1), (True, ["--verbose", 0], 0), (False, [], 0)],
)
def test_terminal_gets_one_progress_bar(is_terminal, options, bar_count, bar_class, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    run_zoo_train("CartPole-v1", "-n", 16, *options)
    assert sum(call.args[0] for call in bar_class.return_value.update.call_args_list) == 16 * bar_count


def test_progress_bar_is_closed_after_error(bar_class, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(RuntimeError, match="step failed"):
        run_zoo_train("CartPole-v1", "-n", 16, "-params", f"callback:'{__name__}.Failure'")
    bar_class.return_value.close.assert_called()
