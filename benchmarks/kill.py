"""Kills a real zoo run with SIGKILL at random times, half of them during a save, and resumes it with -i.

python benchmarks/kill.py [--kills 20] [--small-disk DIRECTORY]

DIRECTORY should be on a file system of about 100 MB, which is then filled to make a save fail.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sb3_dueling import DuelingDoubleDQN

ENV_ID = "PongNoFrameskip-v4"
# The default recipe, with a checkpoint every second rather than every two minutes
TRAIN_SCRIPT = """
from sb3_dueling import checkpoints
checkpoints.RollingCheckpoint.__init__.__defaults__ = (1.0, 0)
checkpoints._MIN_INTERVAL_TO_SAVE_RATIO = 0
from rl_zoo3.train import train
train()
"""


def read_saved_timesteps(checkpoint: Path) -> int:
    model = DuelingDoubleDQN.load(checkpoint, device="cpu")
    model.load_replay_buffer(checkpoint)
    assert model.replay_buffer.size() * model.n_envs == model.num_timesteps, (
        "The buffer's size differs from num_timesteps."
    )
    return model.num_timesteps


def wait_for_file(process: subprocess.Popen, directory: Path, pattern: str) -> None:
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


def kill_repeatedly(log_directory: Path, kill_count: int) -> Path:
    rng, checkpoint, timesteps = random.Random(0), None, 0
    for run in range(1, kill_count + 1):
        run_directory = log_directory / "dueling_ddqn" / f"{ENV_ID}_{run}"
        command = [
            sys.executable,
            "-u",
            "-c",
            TRAIN_SCRIPT,
            "--algo",
            "dueling_ddqn",
            "--env",
            ENV_ID,
            "-f",
            str(log_directory),
        ]
        command += ["-i", str(checkpoint)] if checkpoint else []
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            wait_for_file(process, run_directory, "checkpoint.zip")
            if run % 2:
                wait_for_file(process, run_directory, ".*.partial")
            time.sleep(rng.uniform(0, 0.05 if run % 2 else 1.5))
            process.kill()
            output = process.stdout.read()
        assert checkpoint is None or f"the replay buffer in {checkpoint}" in output, output
        checkpoint = run_directory / "checkpoint.zip"
        previous_timesteps, timesteps = timesteps, read_saved_timesteps(checkpoint)
        assert timesteps > previous_timesteps
        phase = "during a save" if any(run_directory.glob(".*.partial")) else "between saves"
        print(f"Kill {run}, {phase}: the checkpoint is intact at timestep {timesteps:,}.", flush=True)
    return checkpoint


def save_onto_full_disk(checkpoint: Path, directory: Path) -> None:
    model, target, filler_file = DuelingDoubleDQN.load(checkpoint), directory / "checkpoint.zip", directory / "filler"
    model.save_checkpoint(target)
    filler_file.write_bytes(bytes(shutil.disk_usage(directory).free - target.stat().st_size // 2))
    try:
        model.save_checkpoint(target)
    except OSError as error:
        print(f"The save failed ({error}); the checkpoint is intact at timestep {read_saved_timesteps(target):,}.")
    else:
        raise AssertionError("The disk was not full.")
    finally:
        filler_file.unlink()
        target.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    if options.small_disk and shutil.disk_usage(options.small_disk).free > 1e9:
        parser.error("--small-disk would be filled, and it has over 1 GB free.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        last_checkpoint = kill_repeatedly(Path(temporary_directory).resolve(), options.kills)
        if options.small_disk:
            save_onto_full_disk(last_checkpoint, options.small_disk)
