"""The ``sb3-dueling`` command: the arguments of ``explain``, ``export`` and ``study``."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_dueling import analysis
from sb3_dueling.analysis.study.devices import DEVICES
from sb3_dueling.analysis.study.report import format_scores

_RUN_HELP = "a zoo run directory or a model zip, of dueling_ddqn or of SB3's DQN"
_LOAD_BEST_HELP = "open the run directory's best_model.zip instead of its final model"
_EXAMPLES = {
    "explain": [
        "logs/dueling_ddqn/CartPole-v1_1 --load-best --output explained",
        "agent.zip --action-names left right --output explained",
    ],
    "export": [
        "logs/dueling_ddqn/CartPole-v1_1 --output agent.zip",
        "logs/dueling_ddqn/CartPole-v1_1 --output agent.onnx",
    ],
    "study": [
        "--env CartPole-v1 --variants dqn dueling_ddqn --seeds 1 2 -n 3000 --output study",
        "--env CartPole-v1 Acrobot-v1 --file variants.yml --output study",
    ],
}


def _run_explain(**options: Any) -> None:
    analysis.explain(**options)
    print(f"Wrote {Path(options['output'], 'agent.mp4')} and {Path(options['output'], 'report.html')}")


def _run_export(**options: Any) -> None:
    if Path(options["output"]).suffix.lower() == ".zip":
        analysis.export_zip(**options)
        print(f"Wrote {options['output']} ({Path(options['output']).stat().st_size / 1e6:.2f} MB), for inference only")
        return
    inputs = ", ".join(f"{name} {description}" for name, description in analysis.export_onnx(**options).items())
    print(f"Wrote {options['output']}: {inputs} -> q, action")


def _run_study(**options: Any) -> None:
    # A scheduler's SIGTERM stops the runs as Ctrl-C does, so that they save first.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        table = analysis.run_study(**options)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print(format_scores(table))
    print(f"Wrote {Path(options['output'], 'results.csv')} and {Path(options['output'], 'report.html')}")
    if failure_count := table["error"].count():
        sys.exit(f"{failure_count} of the runs failed. The same command retries them.")


def _parse_env_kwarg(argument: str) -> tuple[str, object]:
    """The zoo's syntax, in which the value is a Python expression."""
    name, _, expression = argument.partition(":")
    try:
        return name, eval(expression, {})
    except Exception as error:
        raise argparse.ArgumentTypeError(
            f"expected NAME:VALUE with a Python value, as in size:8 or mode:\"'hard'\", got {argument} ({error})"
        ) from error


def _add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gym-packages", nargs="+", metavar="MODULE", help="modules to import, which register envs")
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        type=_parse_env_kwarg,
        metavar="NAME:VALUE",
        help="arguments of the env's constructor",
    )


def _format_examples(commands: Iterable[str]) -> str:
    return "examples:" + "".join(f"\n  sb3-dueling {command}" for command in commands)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-dueling",
        description="Explain, export and compare Dueling Double DQN agents.",
        epilog=_format_examples(f"{name} {examples[0]}" for name, examples in _EXAMPLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('sb3-dueling')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, function: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        # Options that are not given are left out, so the defaults are the Python functions'.
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_format_examples(f"{name} {example}" for example in _EXAMPLES[name]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
        )
        command.set_defaults(function=function)
        return command

    command = add_command("explain", _run_explain, "write a video and a page that show what an agent learned")
    add = command.add_argument
    add("run", metavar="RUN", help=_RUN_HELP)
    add("--output", required=True, metavar="DIR")
    add("--load-best", action="store_true", help=_LOAD_BEST_HELP)
    add("--env", dest="env_id", metavar="ID", help="Id or module:Id (the one that the run or the model records)")
    _add_env_arguments(command)
    add("--episodes", dest="n_episodes", type=int, metavar="N", help="episodes to evaluate (5); the video shows one")
    add("--feature-names", nargs="+", metavar="NAME", help="one for each number in an observation")
    add("--action-names", nargs="+", metavar="NAME", help="one for each action")
    add("--video-steps", type=int, metavar="N", help="limit on the video's length (5000)")
    add("--gif", dest="gif_seconds", type=float, metavar="SECONDS", help="also write the video's start as a GIF")
    add("--seed", type=int, help="seed of the episodes (0)")

    add = add_command(
        "export", _run_export, "write an agent as an ONNX model, or as a zip for inference only"
    ).add_argument
    add("run", metavar="RUN", help=_RUN_HELP)
    add("--output", required=True, metavar="FILE", help="a name that ends in .zip or .onnx")
    add("--load-best", action="store_true", help=_LOAD_BEST_HELP)

    command = add_command("study", _run_study, "train and compare variants over envs and seeds")
    add = command.add_argument
    add("--env", dest="env_ids", nargs="+", required=True, metavar="ID", help="each Id or module:Id")
    add("--output", required=True, metavar="DIR")
    _add_env_arguments(command)
    add("--variants", nargs="+", metavar="NAME", help="dqn, ddqn, dueling_dqn, dueling_ddqn, or the study file's")
    add("--seeds", nargs="+", type=int, metavar="SEED", help="one run each (1 2 3)")
    add("-n", "--n-timesteps", type=int, metavar="STEPS", help="timesteps per run (each recipe's)")
    add(
        "--file",
        dest="study_file",
        metavar="YAML",
        help="more variants, as hyperparameter overrides; lists form a grid",
    )
    add("--episodes", dest="n_episodes", type=int, metavar="N", help="episodes in each evaluation (20)")
    add("--evaluations", dest="n_evaluations", type=int, metavar="N", help="per run; the last is its score (10)")
    add("--minutes", type=float, help="limit on each run's training time")
    add("--threshold", type=float, metavar="SCORE", help="for steps to threshold (the env's own; on Atari a human's)")
    add("--jobs", dest="n_jobs", type=int, metavar="N", help="most runs at a time (one per core), memory permitting")
    add("--device", choices=DEVICES, help="auto, the default, uses a GPU for envs with images or grids")
    add("--runs-per-gpu", type=int, metavar="N", help="most runs that share a GPU (4)")
    add("--ray-address", metavar="ADDRESS", help="run on this Ray cluster")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_build_parser().parse_args(arguments))
    if "env_kwargs" in options:
        options["env_kwargs"] = dict(options["env_kwargs"])
    try:
        options.pop("function")(**options)
    except (ValueError, OSError, ImportError, gym.error.Error) as error:
        sys.exit("sb3-dueling: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(130)
