from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def read_versions(lines, operator):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {
        canonicalize_name(requirement.name): specifier.version
        for requirement in requirements
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def test_lower_bounds_are_tested_versions():
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    sections = [config["options"]["install_requires"], *config["options.extras_require"].values()]
    lower_bounds = read_versions("\n".join(sections).splitlines(), ">=")
    tested_versions = read_versions((ROOT / "constraints.txt").read_text().splitlines(), "==")
    assert {"torch", "onnxscript"} <= lower_bounds.keys()
    assert lower_bounds == {name: tested_versions[name] for name in lower_bounds}
