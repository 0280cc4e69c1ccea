"""Chooses the device of a study's runs."""

import os
from collections.abc import Sequence
from contextlib import closing

import torch as th

from sb3_dueling.analysis.study.plan import Job
from sb3_dueling.execution.selection import has_images_or_grids
from sb3_dueling.zoo.run_directory import make_recipe_env

DEVICES = ("auto", "cpu", "cuda")
VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def list_gpu_ids() -> list[str]:
    """This process's GPUs, as ``CUDA_VISIBLE_DEVICES`` identifies them to a child process."""
    count, visible_ids = th.cuda.device_count(), os.environ.get(VISIBLE_GPUS_VARIABLE)
    return visible_ids.split(",")[:count] if visible_ids else [str(index) for index in range(count)]


def _has_images(job: Job) -> bool:
    try:
        with closing(make_recipe_env(job.env_id, job.config, job.get_env_kwargs())) as env:
            return has_images_or_grids(env.observation_space)
    except Exception:  # The run reports an env's error itself, without stopping the other runs.
        return False


def select_devices(jobs: Sequence[Job], device: str, gpu_count: int) -> dict[str, str]:
    """
    The device of each env. All of its variants get the same one, so that their training times can be compared.

    :param device: One of ``DEVICES``
    """
    if device == "cuda" and not gpu_count:
        raise ValueError('device="cuda" requires a GPU, and none is available.')
    if device != "auto":
        return {job.env_id: device for job in jobs}
    # A small MLP's update takes less time than launching its kernels on a GPU.
    variant_jobs = {(job.env_id, job.variant): job for job in jobs}.values()
    image_env_ids = {job.env_id for job in variant_jobs if gpu_count and _has_images(job)}
    return {job.env_id: "cuda" if job.env_id in image_env_ids else "cpu" for job in jobs}
