import os
import signal
from functools import cache, partial

import pytest
import torch as th
from hypothesis import settings
from stable_baselines3 import DQN
from torch.utils._pytree import tree_map_only

os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", MPLBACKEND="Agg", OMP_NUM_THREADS="1")
th.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def two_threads():
    th.set_num_threads(2)
    yield
    th.set_num_threads(1)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not th.cuda.is_available():
        pytest.skip("requires a CUDA GPU")


@cache
def initialize_lazy_backend():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """A device other than the CPU. Torch's ``lazy`` device needs no GPU, and rejects ``.numpy()`` as CUDA does."""
    if request.param == "lazy":
        initialize_lazy_backend()
        # Otherwise the optimizer keeps the CPU parameters.
        th.__future__.set_swap_module_params_on_conversion(True)
        request.addfinalizer(partial(th.__future__.set_swap_module_params_on_conversion, False))
        # Lazy tensors have no storage to write or to read into.
        save, load = th.save, th.load
        monkeypatch.setattr(th, "save", lambda state, file: save(tree_map_only(th.Tensor, th.Tensor.cpu, state), file))
        monkeypatch.setattr(th, "load", lambda file, **kwargs: load(file, **kwargs | {"map_location": "cpu"}))
        # Each step's operators are compiled together, unless the trace is cut.
        monkeypatch.setattr(DQN, "_on_step", lambda model, step=DQN._on_step: (th._lazy.mark_step(), step(model)))
    else:
        monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(autouse=True)
def restore_sigterm_handler():
    """Starting a Ray cluster in this process installs a handler that exits with another status."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)
