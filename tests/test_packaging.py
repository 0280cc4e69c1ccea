import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_command(*command, cwd=None):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("method", ["wheel", "git", "editable"])
def test_install_registers_with_zoo_and_uninstall_removes_all_files(method, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would shadow the installed package.
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "logs", "build", "*.egg-info", "__pycache__"))
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    python, site_packages = venv / "bin/python", next(venv.glob("lib/*/site-packages"))
    # Shares this environment's dependencies, but not its startup files.
    (site_packages / "zz_dependencies.pth").write_text(sysconfig.get_path("purelib"))
    initial_files = {path for path in venv.rglob("*") if path.is_file()}

    if method == "wheel":
        run_command(sys.executable, "-m", "build", "--no-isolation", source)
        target = list(source.glob("dist/*.whl"))
    elif method == "git":
        for arguments in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t"]):
            run_command("git", "-C", source, *arguments)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["--editable", source]
    run_command(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", *target)

    output = run_command(
        python,
        "-m",
        "rl_zoo3.train",
        "--algo",
        "dueling_ddqn",
        "--env",
        "PongNoFrameskip-v4",
        "-n",
        16,
        "--eval-freq",
        -1,
        "-params",
        "n_envs:1",
    )
    assert f"Loading hyperparameters from: {source if method == 'editable' else venv}" in output
    assert (tmp_path / "logs/dueling_ddqn/PongNoFrameskip-v4_1/PongNoFrameskip-v4.zip").is_file()
    if method == "wheel":
        # As in the README. The clone's package then shadows the installed one.
        run_command(
            python, "-m", "rl_zoo3.train", "--algo", "dueling_ddqn", "--env", "CartPole-v1", "-n", 16, cwd=source
        )
    if method != "editable":
        assert (site_packages / "sb3_dueling/py.typed").is_file()
        assert not list(site_packages.rglob("PongNoFrameskip-v4.zip"))
        assert (site_packages / "sb3_dueling/analysis/templates/base.html").is_file()
    imported = run_command(
        python, "-c", "import sys; print([name for name in sys.modules if name.endswith(('_hook', 'ing'))])"
    )
    assert "'_sb3_dueling_hook'" in imported
    assert "'sb3_dueling'" not in imported

    run_command(python, "-m", "pip", "uninstall", "--yes", "sb3-dueling")
    assert {path for path in venv.rglob("*") if path.is_file()} == initial_files
