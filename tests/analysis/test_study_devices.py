"""Where a study's runs are placed, with mocks of the GPUs, the processes and Ray."""

import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch as th
from helpers import PONG

from sb3_dueling.analysis import run_study
from sb3_dueling.analysis.study import runner, workers


@pytest.fixture
def get_placements(monkeypatch):
    """Runs a study, and returns each env's device and visible GPUs."""
    placements = {}

    def start_process(command, cwd, env, **kwargs):
        placements[cwd.parts[-3]] = command[-1].split("'")[1], env["CUDA_VISIBLE_DEVICES"]
        return MagicMock()

    def get_placements(gpu_count, **options):
        monkeypatch.setattr(th.cuda, "device_count", lambda: gpu_count)
        run_study(["CartPole-v1", PONG], "out", ["dqn"], [1], progress=False, **options)
        return list(placements.values())

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(runner, "estimate_run_bytes", lambda job: 1)
    monkeypatch.setattr(workers, "subprocess", MagicMock(Popen=start_process, TimeoutExpired=subprocess.TimeoutExpired))
    return get_placements


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected"),
    [
        (0, "auto", [("cpu", "3,5"), ("cpu", "3,5")]),
        (2, "auto", [("cpu", "3,5"), ("cuda", "3")]),
        (2, "cpu", [("cpu", "3,5"), ("cpu", "3,5")]),
        (2, "cuda", [("cuda", "3"), ("cuda", "3")]),
    ],
)
def test_only_image_envs_get_gpu_by_default(gpu_count, device, expected, get_placements):
    assert get_placements(gpu_count, device=device, n_jobs=1) == expected


def test_cuda_without_gpu_is_rejected(get_placements):
    with pytest.raises(ValueError, match="requires a GPU"):
        get_placements(0, device="cuda")


def test_runs_fill_gpus_evenly(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(th.cuda, "device_count", lambda: 2)
    executor = workers.LocalExecutor(runs_per_gpu=2)
    with ExitStack() as runs:
        assert runs.enter_context(executor._reserve_gpu()) == "0"
        with executor._reserve_gpu() as gpu_id:
            assert gpu_id == "1"
        assert [runs.enter_context(executor._reserve_gpu()) for _ in range(3)] == ["1", "0", "1"]
        assert executor._free_slots.empty()


@pytest.mark.parametrize(("device", "gpu_fraction", "memory_bytes"), [("cuda", 0.25, 5), ("cpu", 0, 7)])
def test_ray_run_requests_its_share_of_gpu(device, gpu_fraction, memory_bytes, monkeypatch):
    ray, step_counts = MagicMock(), []
    ray.nodes.return_value = [{"Alive": True, "Resources": node} for node in ({"memory": 9}, {"memory": 5, "GPU": 1})]
    ray.get.return_value = True, 120, {}
    create_actor = ray.remote.return_value.return_value.remote
    create_actor.return_value.__ray_ready__ = MagicMock()
    monkeypatch.setitem(sys.modules, "ray", ray)
    workers._RayExecutor(4).run_trial(workers.Trial(Path(), 7, device, step_counts.append), threading.Event())
    ray.remote.assert_called_once_with(num_cpus=1, num_gpus=gpu_fraction, memory=memory_bytes)
    create_actor.assert_called_once_with({}, device)
    assert step_counts == [120]
