import re
import shlex
from importlib.metadata import version

import pytest

from sb3_dueling import cli


def read_output(arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(arguments)
    return capsys.readouterr().out


def test_version(capsys):
    assert read_output(["--version"], capsys) == f"sb3-dueling {version('sb3-dueling')}\n"


@pytest.mark.parametrize("command", ["", "explain", "export", "study"])
def test_help_has_examples_that_parse(command, capsys):
    help_text = read_output([*command.split(), "--help"], capsys)
    examples = re.findall(f"^  sb3-dueling ({command}.*)", help_text, re.MULTILINE)
    assert examples
    assert all(cli._build_parser().parse_args(shlex.split(example)).output for example in examples)
