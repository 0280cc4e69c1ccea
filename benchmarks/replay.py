"""Measures the replay buffer on real Atari frames. docs/replay.md has the figures.

python benchmarks/replay.py [size] [resident] [calls] [scaling] [compression] [saving]

`scaling` needs 6 GB of memory.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling import DuelingDoubleDQN, make_atari
from sb3_dueling.replay import CompactReplayBuffer
from sb3_dueling.replay.adapters import adapt_buffer
from sb3_dueling.replay.frame_codec import FrameCodec
from sb3_dueling.replay.serialization import read_buffer, write_buffer

GAMES = (
    *("Pong", "Breakout", "Seaquest", "Qbert", "BeamRider", "Zaxxon"),
    *("MsPacman", "Riverraid", "BattleZone", "Enduro", "SpaceInvaders", "BankHeist"),
)
IMAGE_SPACE, VECTOR_SPACE = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Box(-1, 1, (8,))
ACTION_SPACE = spaces.Discrete(18)
BATCH_SIZE = 32
Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[dict]]


def play_game(game: str, step_count: int) -> Iterator[Step]:
    """Yield the arguments of ``add`` for random play in one env."""
    env = make_atari(f"{game}NoFrameskip-v4", seed=0)
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(step_count):
        action = np.array([env.action_space.sample()])
        new_obs, reward, done, infos = env.step(action)
        next_obs = infos[0]["terminal_observation"][None] if done[0] else new_obs
        yield obs.transpose(0, 3, 1, 2).copy(), next_obs.transpose(0, 3, 1, 2).copy(), action, reward, done, [{}]
        obs = new_obs


@cache
def record_steps(game: str | None) -> list[Step]:
    """2,048 steps of ``game``, or of random vectors for None."""
    if game is not None:
        return list(play_game(game, 2048))
    vectors = np.random.default_rng(0).random((2049, 1, 8), np.float32)
    scalars = np.zeros(1, np.int64), np.ones(1, np.float32), np.zeros(1, bool)
    return [(vectors[step], vectors[step + 1], *scalars, [{}]) for step in range(2048)]


def replay_steps(game: str | None, n_envs: int) -> Iterator[Step]:
    """Repeat the recording, with each env at its own offset. Only adjacent steps share frames, so none is saved."""
    steps = record_steps(game)
    columns = [np.concatenate(column) for column in islice(zip(*steps, strict=True), 5)]
    positions = np.arange(n_envs) * (len(steps) // n_envs)
    while True:
        yield (*(column[positions] for column in columns), [{}] * n_envs)
        positions = (positions + 1) % len(steps)


def make_buffer(game: str | None, size: int, n_envs: int = 1, buffer_class: type = CompactReplayBuffer, **options):
    return buffer_class(size, IMAGE_SPACE if game else VECTOR_SPACE, ACTION_SPACE, "cpu", n_envs, **options)


def tile_recording(game: str | None, size: int, **options) -> CompactReplayBuffer:
    """A full buffer of separate copies of the recording. This is much faster than ``add``."""
    source, buffer = make_buffer(game, 2000), make_buffer(game, size, **options)
    for step in record_steps(game)[:2000]:
        source.add(*step)
    names = ["actions", "rewards", "dones", "continues"] + ([] if game else ["observations", "next_observations"])
    if game:
        source_pool, pool = source.observations.pool, buffer.observations.pool
        pool.codec.dictionary = source_pool.codec.dictionary
        ids = np.array([source.observations.frame_ids, source.next_observations.frame_ids])
        distinct_ids, frame_numbers = np.unique(ids, return_inverse=True)
        blocks = [bytearray(block) for block in source_pool.store.get_blocks(distinct_ids)]
    for start in range(0, size, 2000):
        rows = slice(start, start + 2000)
        for name in names:
            getattr(buffer, name)[rows] = getattr(source, name)
        if game:
            ids = np.array(pool.add_blocks(list(map(bytes, blocks))))[frame_numbers]
            pool.assign_ids(buffer.observations.frame_ids[rows], ids[0])
            pool.assign_ids(buffer.next_observations.frame_ids[rows], ids[1])
        if buffer.priorities is not None:
            buffer.priorities.add(np.arange(start, start + 2000))
    buffer.full = True
    return buffer


def time_alternately(functions: list[Callable[[], object]], call_count: int) -> list[float]:
    """The median microseconds of one call of each function, over rounds that alternate between them."""

    def time_calls(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        return (time.perf_counter() - start) / call_count * 1e6

    rounds = [[time_calls(function) for function in functions] for _ in range(9)]
    return [statistics.median(durations) for durations in zip(*rounds, strict=True)]


def make_sampler(buffer: ReplayBuffer, n_steps: int = 1) -> Callable[[], None]:
    """What one update does with the buffer."""
    adapter, td_errors = adapt_buffer(buffer), th.rand(BATCH_SIZE)

    def sample_batch() -> None:
        batch = adapter.sample(BATCH_SIZE, None, 0.99, n_steps, 0.5)
        if batch.indices is not None:
            adapter.update_priorities(batch.indices, td_errors)

    return sample_batch


def measure_size() -> None:
    sizes = {}
    for game in GAMES:
        buffer = make_buffer(game, 10**6, priority_exponent=0.5)
        for step in play_game(game, 10_000):
            buffer.add(*step)
        sizes[game] = buffer.estimate_full_bytes() / 1e9
        print(f"{game}: {sizes[game]:.2f} GB")
    print(f"Median: {statistics.median(sizes.values()):.2f} GB")


def measure_resident() -> None:
    game = "SpaceInvaders"
    steps = replay_steps(game, 16)
    next(steps)
    initial_bytes = psutil.Process().memory_info().rss
    buffer = make_buffer(game, 10**6, 16, priority_exponent=0.5)
    for step in islice(steps, 2 * buffer.buffer_size):
        buffer.add(*step)
    resident_bytes = psutil.Process().memory_info().rss - initial_bytes
    estimated_bytes = buffer.estimate_full_bytes()
    print(f"{game}, filled twice: {resident_bytes / 1e9:.2f} GB resident, {estimated_bytes / 1e9:.2f} GB estimated")


def time_add(buffer: ReplayBuffer, steps: Iterator[Step]) -> float:
    """The mean microseconds of ``add`` while it overwrites old transitions."""
    durations = []
    for step in islice(steps, 2 * buffer.buffer_size):
        start = time.perf_counter()
        buffer.add(*step)
        durations.append(time.perf_counter() - start)
    return statistics.fmean(durations[buffer.buffer_size :]) * 1e6


def measure_calls() -> None:
    for game in (None, "Pong", "MsPacman"):
        for n_envs, size in ((1, 4000), (8, 4000), (64, 12_800)):
            buffers = [make_buffer(game, size, n_envs, cls) for cls in (CompactReplayBuffer, ReplayBuffer)]
            add_time, sb3_add_time = (time_add(buffer, replay_steps(game, n_envs)) for buffer in buffers)
            print(f"{game or 'Vectors'}, add for {n_envs} envs: {add_time:.0f} µs, SB3 {sb3_add_time:.0f} µs")
        samplers = [make_sampler(buffers[0]), make_sampler(buffers[0], 3), partial(buffers[1].sample, BATCH_SIZE)]
        one_step, three_steps, sb3 = time_alternately(samplers, 100)
        print(f"{game or 'Vectors'}, sample: {one_step:.0f} µs, 3-step {three_steps:.0f} µs, SB3 {sb3:.0f} µs")


def measure_scaling() -> None:
    for game in (None, "Breakout"):
        buffers = [tile_recording(game, size, priority_exponent=0.5) for size in (10**5, 10**7)]
        for label, n_steps in (("3-step prioritized", 3), ("uniform", 1)):
            small, large = time_alternately([make_sampler(buffer, n_steps) for buffer in buffers], 200)
            print(f"{game or 'Vectors'}, {label}: {small:.0f} µs, {large:.0f} µs at 10 million ({large / small:.2f}×)")
            for buffer in buffers:
                buffer.priorities = None


def measure_compression() -> None:
    durations = []

    def add_timer(method: Callable) -> Callable:
        def call_method(*arguments: object) -> object:
            start = time.perf_counter()
            result = method(*arguments)
            durations.append(time.perf_counter() - start)
            return result

        return call_method

    for game in ("Pong", "MsPacman", "SpaceInvaders"):
        options = {"buffer_size": 10_000, "learning_starts": 1000, "seed": 0, "device": "cpu"}
        model = DuelingDoubleDQN("CnnPolicy", f"{game}NoFrameskip-v4", **options).learn(1040)
        durations.clear()
        with patch.multiple(FrameCodec, encode=add_timer(FrameCodec.encode), decode=add_timer(FrameCodec.decode)):
            start = time.perf_counter()
            model.learn(800, reset_num_timesteps=False)
            elapsed = time.perf_counter() - start
        print(f"{game}: {sum(durations) / elapsed:.1%} of the time in the codec, at {800 / elapsed:.0f} steps/s")


def measure_saving() -> None:
    # Copies of a block are 2,000 frames apart, which is beyond the 512 KB window of Zstandard's level 1.
    buffer = tile_recording("MsPacman", 10**6)
    with tempfile.TemporaryDirectory() as directory:
        path, start = Path(directory, "buffer.pkl"), time.perf_counter()
        with ZipFile(path, "w") as archive:
            write_buffer(archive, buffer, "")
        saved = time.perf_counter()
        with path.open("rb") as stream:
            read_buffer(stream, make_buffer("MsPacman", 10**6), path)
        loaded, megabytes = time.perf_counter(), path.stat().st_size / 1e6
    print(f"MsPacman: {megabytes:.0f} MB, saved in {saved - start:.1f} s, loaded in {loaded - saved:.1f} s")


def main() -> None:
    functions = (measure_size, measure_resident, measure_calls, measure_scaling, measure_compression, measure_saving)
    parts = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
