"""A rolling checkpoint, which is also written on SIGTERM and SIGINT."""

import itertools
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.files import remove_partial_writes
from sb3_dueling.serialization.archive import CHECKPOINT_NAME, read_saved_attributes

# The interval is at least this multiple of the last save's duration, however large the buffer is.
_MIN_INTERVAL_TO_SAVE_RATIO = 100
# Launchers forward a SIGINT that the process has already received; only a later one is the user's second.
_SIGNAL_DEBOUNCE_SECONDS = 1.0

SignalHandler = Callable[[int, FrameType | None], object] | int | None


class RollingCheckpoint(BaseCallback):
    """
    Maintains ``output_directory/checkpoint.zip``, which holds the model and its buffer and is replaced atomically.

    It is written periodically, when training ends, and on SIGTERM and Ctrl-C. After a signal's save, the previous
    handler runs: by default the process exits, or ``KeyboardInterrupt`` is raised. The checkpoint of another run is
    renamed to ``checkpoint_N.zip``, not replaced.

    :param output_directory: Directory of the checkpoint
    :param interval: Seconds between saves; longer where saving would take over 1% of the time
    :param verbose: 1 prints a line for each save
    """

    model: DuelingDoubleDQN

    def __init__(self, output_directory: str | os.PathLike[str], interval: float = 120.0, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.path = Path(output_directory) / CHECKPOINT_NAME
        self.interval = interval
        #: Seconds spent saving
        self.time_spent = 0.0
        self._previous_handlers: dict[int, SignalHandler] = {}
        #: The time at which each unhandled signal first arrived
        self._pending_signals: dict[int, float] = {}
        #: Where this callback has moved the checkpoints of other runs, by run id
        self._backup_paths: dict[str, Path] = {}
        self._is_training = False

    def _on_training_start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_writes(self.path)
        self._next_save_time = time.monotonic() + self.interval
        self._is_training = True
        self.model.learn_scope.callback(self._on_learn_exit)
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                # None is a handler installed outside Python, which could not be restored.
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._on_signal)

    def _on_signal(self, signal_number: int, frame: FrameType | None) -> None:
        arrival_time = self._pending_signals.setdefault(signal_number, time.monotonic())
        if signal_number == signal.SIGINT and time.monotonic() - arrival_time > _SIGNAL_DEBOUNCE_SECONDS:
            self._forward_pending_signals()
        # An update may be in progress, so the save is deferred, except in an evaluation, which is long and read-only.
        elif any(caller.f_code is evaluate_policy.__code__ for caller, _ in traceback.walk_stack(frame)):
            self._handle_pending_signals()

    def _on_rollout_start(self) -> None:
        if self._pending_signals:
            self._handle_pending_signals()
        elif time.monotonic() >= self._next_save_time:
            self._save_checkpoint()

    def _on_step(self) -> bool:
        # With train_freq in episodes, the next rollout may be far off.
        if self._pending_signals and time.monotonic() - min(self._pending_signals.values()) > _SIGNAL_DEBOUNCE_SECONDS:
            self._handle_pending_signals()
        return True

    def _on_training_end(self) -> None:
        if self._is_training and not self._pending_signals:
            self._save_checkpoint()

    def _on_learn_exit(self) -> None:
        self._is_training = False
        try:
            if self._pending_signals:  # A Ctrl-C also kills subprocess envs, which ends `learn` with their error.
                self._handle_pending_signals()
        finally:
            self._restore_signal_handlers()

    def _restore_signal_handlers(self) -> None:
        for signal_number, handler in self._previous_handlers.items():
            if signal.getsignal(signal_number) == self._on_signal:
                signal.signal(signal_number, handler)
        self._previous_handlers = {}

    def _handle_pending_signals(self) -> None:
        try:
            if self._save_checkpoint():
                print(f"Saved {self.path} at timestep {self.model.num_timesteps:,}.", flush=True)
        finally:
            self._forward_pending_signals()

    def _forward_pending_signals(self) -> None:
        signal_numbers, self._pending_signals = self._pending_signals, {}
        for signal_number in signal_numbers:
            handler = self._previous_handlers[signal_number]
            if not callable(handler):
                raise SystemExit(128 + signal_number)
            handler(signal_number, None)

    def _save_checkpoint(self) -> bool:
        """Write the checkpoint, or warn that it failed. Return whether it was written."""
        start = time.monotonic()
        try:
            self._back_up_other_run()
            self.model.save_checkpoint(self.path)
        # Raising would lose the model in memory too. torch and pickle report a failed write with their own types.
        except Exception as error:
            self._report_failure(error)
            return False
        finally:
            duration = time.monotonic() - start
            self.time_spent += duration
            self._next_save_time = start + duration + max(self.interval, _MIN_INTERVAL_TO_SAVE_RATIO * duration)
        self.logger.record("time/checkpoint_seconds", self.time_spent)
        if self.verbose:
            print(f"The checkpoint at timestep {self.model.num_timesteps:,} took {duration:.2f} s.", flush=True)
        return True

    def _report_failure(self, error: Exception) -> None:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        # Training scripts commonly ignore all warnings, and this one means that progress is not being saved.
        with warnings.catch_warnings(action="always"):
            warnings.warn(
                f"Could not write {self.path} at timestep {self.model.num_timesteps:,}; any earlier checkpoint is "
                f"intact. {type(cause).__name__}: {cause}",
                stacklevel=1,
            )

    def _back_up_other_run(self) -> None:
        """Rename the file at ``path`` unless it is a checkpoint of this run."""
        try:
            attributes = read_saved_attributes(self.path)
            # Format 1 has no run_id, and `load` takes `_learn_id` for it.
            run_id = str(attributes.get("run_id") or attributes.get("_learn_id") or "")
        except FileNotFoundError:
            return
        except ValueError:
            run_id = ""
        if run_id == self.model.run_id:
            return
        candidates = (self.path.with_stem(f"{self.path.stem}_{number}") for number in itertools.count(1))
        # A concurrent run keeps writing to this directory, and must not leave a file for each of its saves.
        backup_path = self._backup_paths.get(run_id) or next(path for path in candidates if not os.path.lexists(path))
        self.path.replace(backup_path)
        if run_id:
            self._backup_paths[run_id] = backup_path
        print(f"{self.path} is not a checkpoint of this run, so it was renamed to {backup_path}.", flush=True)
