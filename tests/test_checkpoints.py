import resource
import shutil
import signal
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch as th
from helpers import StepCallback, flatten_weights, make_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dueling import DuelingDoubleDQN, RollingCheckpoint

CHECKPOINT = Path("run/checkpoint.zip")
FIXTURES = Path(__file__).parent / "fixtures"


def make_signal_callback(timestep, signal_number):
    return StepCallback(lambda model: signal.raise_signal(signal_number) if model.num_timesteps == timestep else None)


def read_saved_counts(path=CHECKPOINT):
    """Return the timesteps of the checkpoint's model and the size of its buffer."""
    model = DuelingDoubleDQN.load(path)
    model.load_replay_buffer(path)
    return model.num_timesteps, model.replay_buffer.size()


def list_checkpoint_names():
    return sorted(path.name for path in CHECKPOINT.parent.iterdir())


@contextmanager
def limit_file_size(byte_count):
    """Make writes fail as on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.fixture
def allow_any_interval(monkeypatch):
    monkeypatch.setattr("sb3_dueling.checkpoints._MIN_INTERVAL_TO_SAVE_RATIO", 0)


@pytest.mark.parametrize(
    ("signal_number", "exception"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_signal_saves_checkpoint_and_ends_training(signal_number, exception):
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(exception):
        make_model().learn(1000, [make_signal_callback(50, signal_number), RollingCheckpoint("run")])
    assert read_saved_counts() == (52, 52)
    assert signal.getsignal(signal_number) == previous_handler


def test_previous_handler_runs_after_save():
    counts = []

    def handle_signal(*_):
        counts.append(read_saved_counts())

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        make_model().learn(100, [make_signal_callback(50, signal.SIGTERM), RollingCheckpoint("run")])
    finally:
        assert signal.signal(signal.SIGTERM, previous_handler) is handle_signal
    assert (counts, read_saved_counts()) == ([(52, 52)], (100, 100))


def test_signal_interrupts_evaluation():
    completed_steps = []

    def send_signal(*_):
        completed_steps.append(signal.raise_signal(signal.SIGTERM))

    evaluation = StepCallback(lambda model: evaluate_policy(model, make_vec_env("CartPole-v1"), callback=send_signal))
    with pytest.raises(SystemExit):
        make_model().learn(100, [evaluation, RollingCheckpoint("run")])
    assert (completed_steps, read_saved_counts()[0]) == ([], 1)


def test_signal_that_kills_env_saves_checkpoint():
    def simulate_killed_worker(model):
        if model.num_timesteps == 30:
            signal.raise_signal(signal.SIGINT)
            raise EOFError

    with pytest.raises(KeyboardInterrupt):
        make_model().learn(100, [StepCallback(simulate_killed_worker), RollingCheckpoint("run")])
    assert read_saved_counts()[1] == 29


def test_periodic_saves_replace_one_file(allow_any_interval):
    counts = []
    recorder = StepCallback(
        lambda model: counts.append(read_saved_counts()) if model.num_timesteps in (10, 42) else None
    )
    make_model().learn(48, [RollingCheckpoint("run", interval=0), recorder])
    assert (counts, list_checkpoint_names()) == ([(8, 8), (40, 40)], ["checkpoint.zip"])


def test_checkpoints_do_not_change_training(two_threads, allow_any_interval):
    model = make_model("image").learn(40, RollingCheckpoint("run", interval=0))
    assert th.equal(flatten_weights(model), flatten_weights(make_model("image").learn(40)))


def test_directory_at_checkpoint_path_warns_and_training_continues():
    CHECKPOINT.mkdir(parents=True)
    with pytest.warns(UserWarning, match="Could not write"):
        assert make_model().learn(40, RollingCheckpoint("run", interval=0)).num_timesteps == 40


def test_unpicklable_attribute_warns_and_training_continues():
    model = make_model()
    model.lock = threading.Lock()
    with pytest.warns(UserWarning, match="Could not write.*cannot pickle"):
        assert model.learn(40, RollingCheckpoint("run", interval=0)).num_timesteps == 40


@pytest.mark.parametrize("saved_share", [0.1, 0.6, 0.99])
def test_failed_save_on_signal_is_reported_despite_warning_filter(saved_share):
    model = make_model().learn(40, RollingCheckpoint("run"))
    callbacks = [make_signal_callback(50, signal.SIGTERM), RollingCheckpoint("run")]
    with (
        warnings.catch_warnings(record=True, action="ignore") as records,
        limit_file_size(int(saved_share * CHECKPOINT.stat().st_size)),
        pytest.raises(SystemExit),
    ):
        model.learn(100, callbacks, reset_num_timesteps=False)
    (message,) = [str(record.message) for record in records]
    assert "checkpoint.zip" in message and "File too large" in message
    assert (read_saved_counts(), list_checkpoint_names()) == ((40, 40), ["checkpoint.zip"])


def test_new_runs_keep_checkpoints_of_earlier_runs(capsys):
    for timesteps in (8, 12, 16):
        make_model().learn(timesteps, RollingCheckpoint("run"))
    counts = {name: read_saved_counts(f"run/{name}")[0] for name in list_checkpoint_names()}
    assert counts == {"checkpoint_1.zip": 8, "checkpoint_2.zip": 12, "checkpoint.zip": 16}
    assert "renamed to run/checkpoint_2.zip" in capsys.readouterr().out


def test_unreadable_checkpoint_is_kept():
    CHECKPOINT.parent.mkdir()
    CHECKPOINT.write_bytes(b"not an archive")
    make_model().learn(8, RollingCheckpoint("run"))
    assert Path("run/checkpoint_1.zip").read_bytes() == b"not an archive"


def test_alternating_runs_keep_one_backup_each():
    runs = [(make_model(), RollingCheckpoint("run")) for _ in range(2)]
    for model, callback in 4 * runs:
        model.learn(4, callback, reset_num_timesteps=False)
    assert list_checkpoint_names() == ["checkpoint.zip", "checkpoint_1.zip", "checkpoint_2.zip"]


def test_resumed_run_replaces_its_checkpoint():
    make_model().learn(40, RollingCheckpoint("run"))
    DuelingDoubleDQN.load(CHECKPOINT, "CartPole-v1").learn(8, RollingCheckpoint("run"))
    assert (read_saved_counts(), list_checkpoint_names()) == ((48, 48), ["checkpoint.zip"])


def test_resumed_format_1_run_replaces_its_checkpoint():
    CHECKPOINT.parent.mkdir()
    shutil.copyfile(FIXTURES / "format1_checkpoint_plain_head.zip", CHECKPOINT)
    DuelingDoubleDQN.load(CHECKPOINT, "CartPole-v1").learn(8, RollingCheckpoint("run"))
    assert list_checkpoint_names() == ["checkpoint.zip"]
