"""Times DuelingDoubleDQN beside SB3's DQN on the same work, and prints a Markdown table.

python benchmarks/speed.py [--device cuda] [--only CASE ...] [--seconds 3] [--repeats 3] [--compare CHECKOUT]

Each implementation has its own process, and they are timed in alternation, so that a noisy machine slows all alike.
"""

import argparse
import importlib.util
import inspect
import io
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

PONG = "PongNoFrameskip-v4"
# Static screens first; the last three scroll.
GAMES = (
    "Pong",
    "Breakout",
    "Qbert",
    "Boxing",
    "Seaquest",
    "MsPacman",
    "SpaceInvaders",
    "Riverraid",
    "Enduro",
    "RoadRunner",
)
BATCHED_GAMES = ("Pong", "Breakout", "Qbert", "Seaquest", "Riverraid")
WARM_UP_STEPS = 512
# Does a little work, and returns the number of units done.
type Work = Callable[[], int]


@dataclass
class Case:
    name: str
    task: str = "learn"
    env_id: str = PONG
    policy: str = "CnnPolicy"
    n_envs: int = 1
    is_batched: bool = False
    #: None leaves torch's default
    thread_count: int | None = None
    uses_sb3_wrapper: bool = False
    uses_cuda_fast_path: bool = True
    #: Predict in a new env, which lacks the wrappers that the model put around its own
    uses_new_env: bool = False
    shared_settings: dict[str, Any] = field(default_factory=dict)
    dueling_settings: dict[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] = ()


def create_game_case(game: str, suffix: str = "", **fields: Any) -> Case:
    return Case(game + suffix, env_id=f"{game}NoFrameskip-v4", **fields)


def create_batched_case(game: str, n_envs: int) -> Case:
    """One update for each step of all envs, on 8 samples a step."""
    settings = {"batch_size": 8 * n_envs, "gradient_steps": 1}
    suffix = f", {n_envs} batched envs, batch {8 * n_envs}"
    return create_game_case(game, suffix, n_envs=n_envs, is_batched=True, shared_settings=settings)


CARTPOLE: dict[str, Any] = {"env_id": "CartPole-v1", "policy": "MlpPolicy"}
COMMON_CASES = [
    Case("Pong, prioritized", dueling_settings={"prioritized_replay": True}),
    Case("Pong, no overlap", dueling_settings={"overlap": False}),
    Case("CartPole", **CARTPOLE, baselines=("qrdqn",)),
    Case(
        "Acrobot, 256×256, batch 256",
        env_id="Acrobot-v1",
        policy="MlpPolicy",
        shared_settings={"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
    Case("predict, Pong", task="predict"),
]
CPU_CASES = [
    *(create_game_case(game, baselines=("qrdqn", "tianshou") * (game == "Pong")) for game in GAMES),
    *(create_batched_case(game, 8) for game in BATCHED_GAMES),
    *COMMON_CASES,
    Case("Pong, 1 thread", thread_count=1),
    Case("Riverraid, 1 thread", env_id="RiverraidNoFrameskip-v4", thread_count=1),
    Case("Pong, no centering", dueling_settings={"policy_kwargs": {"centre_images": False}}),
    Case("Pong, SB3's wrapper", uses_sb3_wrapper=True),
    Case("Pong, 16 envs", n_envs=16),
    Case("Pong, batch 256", shared_settings={"batch_size": 256}),
    Case("Pong, through the zoo", task="zoo"),
    Case("CartPole, 1 thread", **CARTPOLE, thread_count=1),
    Case("CartPole, 16 envs", **CARTPOLE, n_envs=16),
    Case("CartPole, Dict observations", env_id="CartPole-v1", policy="MultiInputPolicy"),
    Case("predict, Pong, channels last", task="predict", uses_new_env=True),
    Case("predict, CartPole", task="predict", **CARTPOLE),
    Case("evaluate_policy, Pong", task="evaluate"),
    Case("save, Pong", task="save"),
    Case("load, Pong", task="load"),
    Case("import", task="import", **CARTPOLE),
]
CUDA_CASES = [
    *map(create_game_case, GAMES[:8]),
    *(create_batched_case(game, 64) for game in BATCHED_GAMES[:2]),
    Case("Pong, without the fast path", uses_cuda_fast_path=False),
    Case("Pong, bf16", dueling_settings={"precision": "bf16"}),
    *COMMON_CASES,
]


def is_dueling(implementation: str) -> bool:
    return implementation in ("dueling", "checkout")


def make_env(case: Case, implementation: str) -> VecEnv:
    if case.policy == "CnnPolicy":
        if not is_dueling(implementation) or case.uses_sb3_wrapper:
            return VecFrameStack(make_atari_env(case.env_id, case.n_envs, 0), 4)
        from sb3_dueling import make_atari

        is_batched = case.is_batched and "batched" in inspect.signature(make_atari).parameters
        return make_atari(case.env_id, case.n_envs, 0, **{"batched": True} if is_batched else {})

    def wrap_in_dict(env: gym.Env) -> gym.Env:
        space = gym.spaces.Dict(first=env.observation_space, second=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda obs: {"first": obs, "second": obs}, space)

    wrapper = wrap_in_dict if case.policy == "MultiInputPolicy" else None
    return make_vec_env(case.env_id, case.n_envs, 0, wrapper_class=wrapper)


def get_settings(case: Case, implementation: str) -> dict[str, Any]:
    """One update per 4 steps at any number of envs, with epsilon at its value for most of a run."""
    return {
        "policy": case.policy,
        "buffer_size": 20_000,
        "learning_starts": WARM_UP_STEPS,
        "batch_size": 32,
        "learning_rate": 1e-4,
        "train_freq": max(4 // case.n_envs, 1),
        "gradient_steps": max(case.n_envs // 4, 1),
        "target_update_interval": 1000,
        "exploration_initial_eps": 0.01,
        "exploration_final_eps": 0.01,
        **case.shared_settings,
        **(case.dueling_settings if is_dueling(implementation) else {}),
    }


def create_zoo_model(case: Case, implementation: str, device: str) -> tuple[DQN, list[Any]]:
    from rl_zoo3.exp_manager import ExperimentManager

    algo, wrapper = "dqn", "stable_baselines3.common.atari_wrappers.AtariWrapper"
    if is_dueling(implementation):
        algo, wrapper = "dueling_ddqn", "sb3_dueling.AtariPreprocessing"
    recipe = get_settings(case, implementation) | {"env_wrapper": wrapper, "frame_stack": 4, "n_timesteps": 1}
    Path("recipe.yml").write_text(yaml.safe_dump({case.env_id: recipe}))
    manager = ExperimentManager(argparse.Namespace(), algo, case.env_id, "logs", config="recipe.yml", device=device)
    return manager.setup_experiment()[0], manager.callbacks


def create_tianshou_work(case: Case) -> Work:
    from tianshou.algorithm import DQN as TianshouDQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet
    from tianshou.env.atari.atari_wrapper import wrap_deepmind
    from tianshou.utils.torch_utils import policy_within_training_step

    env = wrap_deepmind(gym.make(case.env_id))
    network = ScaledObsInputActionReprNet(DQNet(4, 84, 84, int(env.action_space.n)))
    policy = DiscreteQLearningPolicy(model=network, action_space=env.action_space, eps_training=0.01)
    algorithm = TianshouDQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-4), target_update_freq=250, is_double=True)
    buffer = VectorReplayBuffer(20_000, 1, ignore_obs_next=True, save_only_last_obs=True, stack_num=4)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer, exploration_noise=True)
    collector.collect(n_step=WARM_UP_STEPS, random=True, reset_before_collect=True)

    def run_update() -> int:
        with policy_within_training_step(policy):
            collector.collect(n_step=4)
            algorithm.update(buffer, 32)
        return 4

    return run_update


def create_work(case: Case, implementation: str, device: str) -> Work:
    if implementation == "tianshou":
        return create_tianshou_work(case)
    if case.task == "import":
        # A program that uses SB3 on Atari imports ale_py too.
        source = "import sb3_dueling" if is_dueling(implementation) else "import stable_baselines3, ale_py"
        return lambda: subprocess.run([sys.executable, "-c", source], check=True) and 1
    from sb3_dueling import DuelingDoubleDQN

    callbacks = None
    if case.task == "zoo":
        model, callbacks = create_zoo_model(case, implementation, device)
    else:
        algorithm = {"sb3": DQN, "qrdqn": QRDQN}.get(implementation, DuelingDoubleDQN)
        # "auto" is each library's default on a machine that has a GPU.
        options = {"env": make_env(case, implementation), "seed": 0, "device": "auto" if device == "cuda" else device}
        if implementation == "dueling" and device == "cuda":
            options["cuda_fast_path"] = case.uses_cuda_fast_path
        model = algorithm(**options, **get_settings(case, implementation))
    model.learn(WARM_UP_STEPS + (8 if device == "cuda" else 4) * max(case.n_envs, 4))
    model.save("model.zip")
    is_fast = case.policy != "CnnPolicy" or device == "cuda"
    step_count = 32 * max(case.n_envs, 4 * (8 if is_fast else 1) * 32 // model.batch_size, 1)
    env = model.get_env()
    if case.uses_new_env:
        env = make_env(case, implementation)
        env.reset()
    observations = [env.step(np.zeros(1, int))[0].copy() for _ in range(100 * (case.task == "predict"))]

    def learn() -> int:
        model.learn(step_count, callbacks, reset_num_timesteps=False)
        return step_count

    return {
        "learn": learn,
        "zoo": learn,
        "predict": lambda: len([model.predict(observation, deterministic=True) for observation in observations]),
        # Monitor counts frames.
        "evaluate": lambda: evaluate_policy(model, env, 1, return_episode_rewards=True)[1][0] // 4,
        "save": lambda: model.save("model.zip") or 1,
        "load": lambda: type(model).load("model.zip", device=device) and 1,
    }[case.task]


def run_worker(case: Case, implementation: str, options: argparse.Namespace, connection: Connection) -> None:
    if implementation == "checkout":
        os.environ["PYTHONPATH"] = str(options.compare)
        sys.path.insert(0, str(options.compare))
    if case.thread_count:
        th.set_num_threads(case.thread_count)
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory(dir=".") as directory, chdir(directory), redirect_stdout(io.StringIO()):
        work = create_work(case, implementation, options.device)
        connection.send(None)
        while seconds := connection.recv():
            start, unit_count = time.perf_counter(), 0
            while time.perf_counter() - start < seconds:
                unit_count += work()
            connection.send(unit_count / (time.perf_counter() - start))
    connection.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def format_range(values: np.ndarray, digit_count: int) -> str:
    return "{:,.{d}f} ({:,.{d}f}–{:,.{d}f})".format(np.median(values), min(values), max(values), d=digit_count)


def run_case(case: Case, options: argparse.Namespace) -> None:
    baselines = [name for name in case.baselines if name == "qrdqn" or importlib.util.find_spec(name)]
    implementations = ["sb3", "dueling", *(["checkout"] if options.compare else baselines)]
    context, connections = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["__main__", "sb3_contrib", "ale_py", "torch._dynamo"])
    for implementation in implementations:
        connection, worker_connection = context.Pipe()
        context.Process(target=run_worker, args=(case, implementation, options, worker_connection), daemon=True).start()
        worker_connection.close()
        connections.append(connection)
    for connection in connections:
        connection.recv()

    def request(connection: Connection, seconds: float) -> float:
        connection.send(seconds)
        return connection.recv()

    rates = np.array([[request(each, options.seconds) for each in connections] for _ in range(options.repeats)]).T
    megabytes = [request(connection, 0) for connection in connections]
    digit_count = 0 if rates.min() > 20 else 2
    for index in range(1, 2 if options.compare else len(implementations)):
        label = case.name if index == 1 else f"{case.name}: {implementations[index]} instead"
        cells = [label, format_range(rates[0], digit_count), format_range(rates[index], digit_count)]
        cells += [format_range(rates[index] / rates[0], 2), f"{megabytes[0]:.0f} / {megabytes[index]:.0f}"]
        cells += [format_range(rates[1] / rates[2], 2)] if options.compare else []
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", default=[], help="the names of the cases to run")
    parser.add_argument("--seconds", type=float, default=3, help="the minimum duration of each timing")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compare", type=lambda path: Path(path).resolve(), help="another checkout, to time as well")
    options = parser.parse_args()
    gpu = f", {th.cuda.get_device_name()}" if options.device == "cuda" else ""
    print(f"{os.cpu_count()} cores, {th.backends.cpu.get_cpu_capability()}{gpu};", end=" ")
    print(f"torch {th.__version__}, Python {platform.python_version()}\n")
    columns = ["Case", "SB3, per second", "Dueling, per second", "Ratio", "Peak MB, SB3 / dueling"]
    columns += ["Ratio to the other checkout"] if options.compare else []
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for case in CUDA_CASES if options.device == "cuda" else CPU_CASES:
        if case.name in options.only or not options.only:
            run_case(case, options)


if __name__ == "__main__":
    main()
