"""Dueling Double DQN. The update that ``train`` submits is in ``learner.py``."""

import io
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self
from zipfile import ZipFile

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule, TrainFreq
from stable_baselines3.common.utils import LinearSchedule, get_parameters_by_name
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize, unwrap_vec_wrapper
from stable_baselines3.dqn import policies as sb3_policies
from torch.utils.serialization import config as serialization_config

from sb3_dueling import progress
from sb3_dueling.augmentation import ImageAugmenter
from sb3_dueling.calibration import Calibrator
from sb3_dueling.config import check_settings, check_update_memory
from sb3_dueling.envs.action_masks import MASK_KEY
from sb3_dueling.envs.copying import DisassembledEnv
from sb3_dueling.envs.description import EnvDescription, describe_env
from sb3_dueling.envs.fast_dummy_vec_env import get_fast_view
from sb3_dueling.envs.inspection import EnvActivity, get_stack_size
from sb3_dueling.envs.preparation import prepare_env
from sb3_dueling.execution.eager import EagerExecutor, Update
from sb3_dueling.execution.engine import Engine
from sb3_dueling.execution.env_overlap import OverlappedEnv, supports_env_overlap
from sb3_dueling.execution.selection import ScheduleSettings, is_small_mlp
from sb3_dueling.exploration import EpsilonGreedy
from sb3_dueling.files import File, atomic_write, resolve_load_path
from sb3_dueling.hyperparameter_log import write_hyperparameters
from sb3_dueling.learner import UpdateSettings
from sb3_dueling.networks import split_values
from sb3_dueling.normalization import Normalization
from sb3_dueling.policies import (
    BUILTIN_POLICIES,
    POLICY_REPLACEMENTS,
    CnnPolicy,
    DuelingDQNPolicy,
    ImpalaPolicy,
    MlpPolicy,
    MultiInputPolicy,
)
from sb3_dueling.prediction import get_prediction_masks, predict_greedy_actions
from sb3_dueling.replay.adapters import ReplayAdapter, adapt_buffer
from sb3_dueling.replay.factory import create_buffer, is_compact_buffer_class
from sb3_dueling.replay.serialization import MismatchError, write_buffer
from sb3_dueling.rollout import (
    MaskTracker,
    StepResult,
    check_finite,
    check_step,
    get_next_observations,
    undo_normalization,
)
from sb3_dueling.serialization.archive import FORMAT_VERSION, read_saved_attributes, verify_checksums
from sb3_dueling.serialization.buffers import find_buffer_file, load_buffer
from sb3_dueling.serialization.inference import remove_training_state, restore_target_network
from sb3_dueling.serialization.loading import (
    check_archive,
    check_overrides,
    derive_overrides,
    get_unpickling_replacements,
    read_normalization,
)
from sb3_dueling.serialization.migrations import migrate_attributes, migrate_optimizer_state

_TRANSIENT_ATTRIBUTES = (
    *("batch_norm_stats", "batch_norm_stats_target", "_saves_for_inference", "_augmenter"),
    *("_engine", "_calibrator", "_mask_tracker", "_training_explorer", "_evaluation_explorer", "_replay_rng"),
    *("learn_scope", "_is_resuming", "_is_collecting", "_is_device_automatic", "_loaded_path", "_env_activity"),
)


class Values(NamedTuple):
    """``q == value[..., None] + advantage``. Column ``i`` is the action ``action_space.start + i``."""

    q: np.ndarray
    value: np.ndarray
    advantage: np.ndarray


class DuelingDoubleDQN(DQN):
    """
    Double DQN (van Hasselt et al. 2016) with a dueling head (Wang et al. 2016): a drop-in for SB3's ``DQN``.

    The parameters up to ``_init_setup_model`` are ``DQN``'s, and ``train_freq`` takes one more unit:
    ``(8, "transition")`` trains every 8 steps of all envs together.

    :param double_q: False gives DQN's target
    :param loss: ``"huber"`` or ``"mse"``
    :param advantage_penalty: Weight in the loss of the variance of Q over the actions
    :param final_advantage_penalty: The value that weight is annealed to, linearly; None keeps it constant
    :param initial_n_steps: The length of the returns at the start, annealed to ``n_steps``; None keeps it constant
    :param initial_gamma: The discount at the start, annealed to ``gamma``; None keeps it constant
    :param horizon_steps: Steps over which those two are annealed, counted across ``learn`` calls; None is the run
    :param terminal_on_reward: Whether a nonzero reward ends the return, for games whose points are independent
    :param max_image_shift: The most pixels by which an update's images are shifted at random, along each axis
    :param prioritized_replay: Whether transitions are replayed in proportion to their TD error (Schaul et al. 2016)
    :param priority_exponent: The paper's alpha; 0 is uniform
    :param importance_exponent: The paper's beta at the start; it rises to 1 by the end of training
    :param exploration_steps: Steps over which epsilon decays, counted across ``learn`` calls, in place of
        ``exploration_fraction`` (0.1 if both are None)
    :param exploration_repeat: The most steps for which a random action is repeated in training
    :param greedy_fraction: The fraction of the run, at its end, in which epsilon is 0
    :param evaluation_eps: Epsilon of ``predict(deterministic=False)``; None uses the training epsilon
    :param use_action_masks: Whether the env's action masks, if it has any, restrict acting and the target
    :param precision: Of the features extractor in updates: ``"fp32"``, ``"bf16"``, or ``"auto"``, which is fp32.
        Weights, head, loss and predictions are always fp32.
    :param overlap: Whether, with images, ``learn`` steps the envs while an update runs. Acting and the priorities
        are then one update behind. Seeded runs still repeat.
    :param cuda_fast_path: Whether a GPU replays updates and acting as CUDA graphs, and holds the replay frames.
        This has not yet run on a GPU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "ImpalaPolicy": ImpalaPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    action_space: spaces.Discrete
    exploration_fraction: float | None  # type: ignore[assignment]
    train_freq: TrainFreq  # type: ignore[assignment]
    #: Callbacks may enter contexts here. They are exited when ``learn`` ends, even by an exception.
    learn_scope: ExitStack
    #: The ``VecNormalize`` that the model was last saved with
    normalization: Normalization | None = None
    #: The env that the model was last saved with
    env_description: EnvDescription | None = None
    #: Whether SB3 transposed the env's images to channels first
    transposes_images = False
    #: Whether training has used action masks
    trained_with_masks = False

    # Unlike `num_timesteps`, never reset
    _lifetime_steps = 0
    # The lifetime step at which epsilon's decay began, and the steps that `exploration_fraction` is a fraction of
    _exploration_start = _exploration_budget = 0
    _restarts_exploration = False
    # The transitions that the buffer must hold before the next update
    _refill_size = 0
    _learn_id = ""

    # These are not saved.
    _is_resuming = _is_collecting = _saves_for_inference = False
    _loaded_path: Path | None = None
    _env_activity: EnvActivity | None = None

    def __init__(
        self,
        policy: str | type[sb3_policies.DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 500,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = True,
        loss: str = "huber",
        advantage_penalty: float = 0.0,
        final_advantage_penalty: float | None = None,
        initial_n_steps: int | None = None,
        initial_gamma: float | None = None,
        horizon_steps: int | None = None,
        terminal_on_reward: bool = False,
        max_image_shift: int = 0,
        prioritized_replay: bool = False,
        priority_exponent: float = 0.5,
        importance_exponent: float = 0.4,
        exploration_steps: int | None = None,
        exploration_repeat: int = 1,
        greedy_fraction: float = 0.0,
        evaluation_eps: float | None = None,
        use_action_masks: bool = True,
        precision: str = "auto",
        overlap: bool = True,
        cuda_fast_path: bool = False,
    ) -> None:
        super().__init__(
            POLICY_REPLACEMENTS.get(policy, policy),
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.double_q = double_q
        self.loss = loss
        self.advantage_penalty = advantage_penalty
        self.final_advantage_penalty = final_advantage_penalty
        self.initial_n_steps = initial_n_steps
        self.initial_gamma = initial_gamma
        self.horizon_steps = horizon_steps
        self.terminal_on_reward = terminal_on_reward
        self.max_image_shift = max_image_shift
        self.prioritized_replay = prioritized_replay
        self.priority_exponent = priority_exponent
        self.importance_exponent = importance_exponent
        self.exploration_fraction = exploration_fraction
        self.exploration_steps = exploration_steps
        self.exploration_repeat = exploration_repeat
        self.greedy_fraction = greedy_fraction
        self.evaluation_eps = evaluation_eps
        self.use_action_masks = use_action_masks
        self.precision = precision
        self.overlap = overlap
        self.cuda_fast_path = cuda_fast_path
        #: Identifies this run in its checkpoints, and is kept by ``load``
        self.run_id = uuid.uuid4().hex
        self.sb3_dueling_format = FORMAT_VERSION
        self._is_device_automatic = device == "auto"
        if _init_setup_model:
            self._setup_model()
            self._check_replay_memory()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if type(self.policy) not in BUILTIN_POLICIES:
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        beta = progress.anneal(self.importance_exponent, 1, self._current_progress_remaining)
        penalty = self.advantage_penalty
        if self.final_advantage_penalty is not None:
            penalty = progress.anneal(penalty, self.final_advantage_penalty, self._current_progress_remaining)
        n_steps = self.n_steps
        if self.initial_n_steps is not None:
            n_steps = round(self._anneal_horizon(self.initial_n_steps, n_steps))

        replay, executor, gamma = self._get_replay(), self._get_executor(), self.current_gamma
        for _ in range(gradient_steps):
            batch = replay.sample(batch_size, self._vec_normalize_env, gamma, n_steps, beta)
            if not self.use_action_masks:
                batch = batch._replace(action_masks=None, next_action_masks=None)
            if self.max_image_shift:
                batch = self._augmenter.shift_batch(batch, self.max_image_shift, self._replay_rng)
            # Runs the three stages of `Learner`: compute_targets, compute_gradients and apply_gradients.
            executor.submit(Update(batch, penalty or None, replay.update_priorities))

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._engine.record_metrics(self.logger, force=not self._engine.is_learning)

    @property
    def current_gamma(self) -> float:
        """The discount that the Q-values are being trained for: ``gamma``, unless ``initial_gamma`` is set."""
        if self.initial_gamma is None:
            return self.gamma
        return 1 - self._anneal_horizon(1 - self.initial_gamma, 1 - self.gamma)

    def _anneal_horizon(self, start: float, end: float) -> float:
        """Geometrically, over ``horizon_steps`` or else over the run."""
        progress_remaining = self._current_progress_remaining
        if self.horizon_steps is not None:
            progress_remaining = progress.get_progress_remaining(self._lifetime_steps, self.horizon_steps)
        return progress.anneal_geometrically(start, end, progress_remaining)

    def _get_replay(self) -> ReplayAdapter:
        assert self.replay_buffer is not None
        return adapt_buffer(self.replay_buffer)

    def _get_executor(self) -> EagerExecutor:
        settings = UpdateSettings(self.double_q, self.loss, self.max_grad_norm, self.precision == "bf16")
        networks, schedule = (self.q_net, self.q_net_target), ScheduleSettings(self.overlap, self.cuda_fast_path)
        return self._engine.get_executor(*networks, self.policy.optimizer, settings, schedule)

    def dump_logs(self) -> None:
        self._engine.record_metrics(self.logger, force=bool(self.logger.output_formats))
        super().dump_logs()

    # Prediction

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """
        Greedy actions. Unless ``deterministic``, each is random with probability ``evaluation_eps``.

        :param action_masks: The legal actions of each observation; by default its ``action_mask`` entry, if it has one
        """
        if self._is_collecting and action_masks is None:
            masks = self._mask_tracker.current_masks
        else:
            masks = get_prediction_masks(self.policy, observation, action_masks, self._has_observed_masks())
        get_greedy_actions = partial(predict_greedy_actions, self.policy, observation, masks, deterministic)
        if deterministic:
            return get_greedy_actions(), state
        if self._is_collecting:
            # The number of rows is known, so a step at which every env explores needs no forward pass.
            explorer, epsilon, repeat_count = self._training_explorer, self.exploration_rate, self.exploration_repeat
            return explorer.select_actions(get_greedy_actions, self.n_envs, epsilon, masks, repeat_count), state
        greedy_actions = get_greedy_actions()
        epsilon = self.exploration_rate if self.evaluation_eps is None else self.evaluation_eps
        actions = self._evaluation_explorer.select_actions(greedy_actions.ravel, greedy_actions.size, epsilon, masks)
        return actions.reshape(greedy_actions.shape), state

    def _has_observed_masks(self) -> bool:
        """Whether an observation's ``action_mask`` entry is in use, and reaches ``predict`` unchanged."""
        if not (self.trained_with_masks and self.use_action_masks):
            return False
        options = (
            vars(self._vec_normalize_env) if self._vec_normalize_env else getattr(self.normalization, "options", {})
        )
        return not (options.get("norm_obs") and MASK_KEY in (options["norm_obs_keys"] or ()))

    def predict_values(self, observation: np.ndarray | dict[str, np.ndarray]) -> Values:
        """Q, V and A for whatever ``predict`` takes. Without a dueling head, V is the best action's Q."""
        self.policy.set_training_mode(False)
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        with th.no_grad():
            q_values = self.q_net(tensors).cpu()
        value, advantage = split_values(self.q_net, q_values)
        return Values(*((array if is_batch else array[0]).numpy() for array in (q_values, value[:, 0], advantage)))

    # Setup

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return prepare_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self.record_env_wrappers()
        if self.normalization is not None:
            env = self.normalization.apply_if_unfitted(self._wrap_env(env, self.verbose))
        super().set_env(env, force_reset)

    def _setup_model(self) -> None:
        # `load` writes straight into `__dict__`, so everything is migrated, checked and derived here.
        migrate_attributes(vars(self))
        check_settings(vars(self))
        max_n_steps = max(self.n_steps, self.initial_n_steps or 1)
        check_update_memory(self.observation_space, self.batch_size, max_n_steps, self.policy_kwargs.get("net_arch"))
        self._augmenter = ImageAugmenter(self.observation_space)
        self._augmenter.check_shift(self.max_image_shift)
        network_settings = self.policy_class, self.policy_kwargs, self.observation_space, self.batch_size
        if self._is_device_automatic and is_small_mlp(*network_settings):
            self.device = th.device("cpu")
        if self.replay_buffer is None:  # unless it was saved with `include`
            self.replay_buffer = self._create_buffer()
        self.replay_buffer.device = self.device
        buffer_class, n_steps = self.replay_buffer_class, self.n_steps
        if is_compact_buffer_class(buffer_class):
            # SB3 would reject n-step returns for Dict observations, and write a false terminal at each `learn`.
            self.n_steps, self.optimize_memory_usage = 1, False
        super()._setup_model()
        self.replay_buffer_class, self.n_steps = buffer_class, n_steps
        # SB3 copies these with each target update, which matters after weights are loaded into `q_net` alone.
        for statistics, network in (
            (self.batch_norm_stats, self.q_net),
            (self.batch_norm_stats_target, self.q_net_target),
        ):
            statistics += get_parameters_by_name(network, ["value_scaler.scale"])
        decay_fraction = progress.get_decay_fraction(self.exploration_fraction, self.exploration_steps)
        epsilons = self.exploration_initial_eps, self.exploration_final_eps
        self.exploration_schedule = LinearSchedule(*epsilons, decay_fraction)
        self._engine, self._mask_tracker = Engine(), MaskTracker()
        if isinstance(self.policy, DuelingDQNPolicy):
            self.policy.uses_cuda_graphs = self.cuda_fast_path

    def _create_buffer(self) -> ReplayBuffer:
        return create_buffer(self, self.priority_exponent if self.prioritized_replay else None)

    def _uses_cuda_fast_path(self) -> bool:
        return self.cuda_fast_path and self.device.type == "cuda"

    def _check_replay_memory(self) -> None:
        if self.env is not None:
            self._get_replay().check_memory(get_stack_size(self.env))

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        # Separate streams, so that evaluation leaves training's alone. A resumed run does not repeat its start.
        entropy = [np.random.randint(2**31) if seed is None else seed, self._lifetime_steps]
        *rngs, self._replay_rng = np.random.default_rng(entropy).spawn(3)
        self._training_explorer, self._evaluation_explorer = (EpsilonGreedy(self.action_space, rng) for rng in rngs)
        if self.replay_buffer is not None:
            self._get_replay().set_rng(self._replay_rng)

    def _convert_train_freq(self) -> None:
        frequency, unit = self.train_freq if isinstance(self.train_freq, tuple | list) else (self.train_freq, "step")
        self.train_freq = TrainFreq(frequency, unit)
        if unit != progress.TRANSITION_UNIT:
            self.train_freq = (frequency, unit)  # type: ignore[assignment]
            super()._convert_train_freq()
        if not isinstance(frequency, int) or frequency < 1:
            raise ValueError(f"train_freq must be an integer >= 1, got {frequency!r}.")

    # The training loop

    @property
    def remaining_timesteps(self) -> int:
        """What remains of the last ``learn`` call's steps, if it was stopped."""
        return max(self._total_timesteps - self.num_timesteps, 0)

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DuelingDoubleDQN",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train. The parameters are ``DQN.learn``'s, with two other defaults.

        :param total_timesteps: By default, the remainder of a stopped run that is resumed, or else 600,000
        :param reset_num_timesteps: By default False in the first call after ``load``, and otherwise True
        """
        if reset_num_timesteps is None:
            reset_num_timesteps = not self._is_resuming
        if total_timesteps is None:
            total_timesteps = (0 if reset_num_timesteps else self.remaining_timesteps) or progress.DEFAULT_TIMESTEPS
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        assert self.env is not None
        with ExitStack() as self.learn_scope:
            callback.on_training_start(locals(), globals())
            try:
                with self._engine.allow_overlap():
                    self._run_loop(self.env, total_timesteps, callback, log_interval)
                self._engine.record_metrics(self.logger, force=True)
            except BaseException:
                self._last_obs = None  # The env may be a step ahead of it.
                raise
            self._calibrator.finish()
            self._env_activity = EnvActivity.from_env(self.env)
            callback.on_training_end()
        return self

    def _run_loop(self, env: VecEnv, end_timestep: int, callback: BaseCallback, log_interval: int | None) -> None:
        if self.verbose >= 1:
            self._get_executor()
            is_moved = self._is_device_automatic and self.device.type == "cpu" and th.cuda.is_available()
            device_reason = " (not the GPU: the network is a small MLP)" if is_moved else ""
            print(f"Training on device {self.device}{device_reason}, {self._engine.description}.")
        overlaps_env = self.overlap and supports_env_overlap(env, self.q_net, self._uses_cuda_fast_path())
        overlapped_env = OverlappedEnv(env) if overlaps_env else None
        stepped_env = overlapped_env or get_fast_view(env)
        while self.num_timesteps < end_timestep:
            assert self.env is not None and self.replay_buffer is not None
            start_step = self._lifetime_steps
            rollout = self.collect_rollouts(
                stepped_env if self.env is env else self.env,
                callback,
                progress.get_rollout_length(self.train_freq, start_step, self.n_envs),
                self.replay_buffer,
                learning_starts=self.learning_starts,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            count = progress.count_due_updates(self.train_freq, self.gradient_steps, start_step, self._lifetime_steps)
            if count and self._is_warm_up_complete():
                if overlapped_env and self.env is env:
                    overlapped_env.deferred_call = partial(self.train, gradient_steps=count, batch_size=self.batch_size)
                else:
                    self.train(gradient_steps=count, batch_size=self.batch_size)
        if overlapped_env:
            overlapped_env.run_deferred_call()

    def _is_warm_up_complete(self) -> bool:
        assert self.replay_buffer is not None
        if self._refill_size and self.replay_buffer.size() * self.n_envs > self._refill_size:
            self._refill_size = 0
        return self._lifetime_steps > self.learning_starts and not self._refill_size

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("learn() requires an environment: pass env= to load(), or call set_env().")
        self._convert_train_freq()
        check_settings(vars(self))
        self._augmenter.check_shift(self.max_image_shift)
        buffer = self._restore_replay_buffer()
        self._get_replay().set_rng(self._replay_rng)
        self._get_replay().set_frame_device(self.device if self._uses_cuda_fast_path() else None)
        self._check_replay_memory()
        was_env_used = self._env_activity and not self._env_activity.is_current(self.env)  # as by `evaluate_policy`
        if was_env_used or (self._is_resuming and self.trained_with_masks):
            self._last_obs = None
        if is_env_reset := reset_num_timesteps or self._last_obs is None:
            self._get_replay().end_episodes()

        planned_end = 0 if reset_num_timesteps else self._total_timesteps
        end, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        check_finite("observation", self._last_obs, self.num_timesteps)
        if is_env_reset or self._is_resuming or not self.use_action_masks:
            self._mask_tracker.start(self.env, self._last_obs, buffer, self.use_action_masks)
        if reset_num_timesteps or self._is_resuming:
            write_hyperparameters(self.logger, vars(self))
        self._calibrator = Calibrator((self.q_net, self.q_net_target), self._vec_normalize_env)
        self._learn_id, self._is_resuming, self._env_activity = uuid.uuid4().hex, False, None

        self._total_timesteps = max(end, planned_end, 1)
        if self._restarts_exploration or (self.num_timesteps == 0 and self.exploration_steps is None):
            self._exploration_start, self._exploration_budget = self._lifetime_steps, total_timesteps
            self._restarts_exploration = False
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._update_exploration_rate()
        if self._lifetime_steps > 0 and buffer.size() == 0:
            capacity = (buffer.buffer_size - 1) * self.n_envs
            self._refill_size = progress.get_refill_size(
                self._lifetime_steps, self.learning_starts, total_timesteps, capacity
            )
            print(f"No saved replay buffer matches: the model collects {self._refill_size:,} steps before any update.")
        return end, callback

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        *args: Any,
        **kwargs: Any,
    ) -> RolloutReturn:
        rollout = super().collect_rollouts(env, callback, train_freq, replay_buffer, *args, **kwargs)
        if not rollout.continue_training:
            # SB3 drops the step at which a callback stops training, though the env has taken it.
            step = StepResult(*(callback.locals[name] for name in ("new_obs", "rewards", "dones", "infos")))
            self._update_info_buffer(step.infos, step.dones)
            self._store_transition(replay_buffer, callback.locals["buffer_actions"], *step)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            self._episode_num += int(step.dones.sum())
        # Here rather than in `train`, which a subclass may replace.
        elif self._is_warm_up_complete() and self.lr_schedule(self._current_progress_remaining) > 0:
            self._calibrator.update(replay_buffer, self._lifetime_steps, self._engine.flush)
        return rollout

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._lifetime_steps < learning_starts:
            masks = self._mask_tracker.current_masks
            actions = self._training_explorer.select_random_actions(self.n_envs, masks, self.exploration_repeat)
            return actions, actions
        # Through `predict`, as in SB3, so that a subclass can change how actions are selected.
        self._is_collecting = True
        try:
            actions, _ = self.predict(self._last_obs, deterministic=False)
        finally:
            self._is_collecting = False
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        assert self.env is not None
        normalizer = self._vec_normalize_env
        step = undo_normalization(StepResult(new_obs, reward, dones, infos), normalizer)
        next_observations = get_next_observations(step, normalizer)
        check_step(step, next_observations, self.num_timesteps)
        masks = self._mask_tracker.advance(self.env, step, next_observations)

        observations: Any = self._last_original_obs if normalizer and normalizer.norm_obs else self._last_obs
        if self.terminal_on_reward:
            dones = np.logical_or(dones, step.rewards)
        replay_buffer.add(observations, next_observations, buffer_action, step.rewards, dones, infos)
        if masks is not None:
            adapt_buffer(replay_buffer).add_action_masks(*masks)
            self.trained_with_masks = True
        self._calibrator.observe_rewards(step.rewards)
        self._last_obs, self._last_original_obs = new_obs, step.observations
        self._lifetime_steps += self.n_envs

    def _on_step(self) -> None:
        super()._on_step()
        self._update_exploration_rate()

    def _update_exploration_rate(self) -> None:
        length = self._exploration_budget if self.exploration_steps is None else self.exploration_steps
        step = self._lifetime_steps - self._exploration_start
        self.exploration_rate = self.exploration_schedule(progress.get_progress_remaining(step, length))
        if max(self._current_progress_remaining, 0) < self.greedy_fraction:
            self.exploration_rate = 0.0
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    # Saving and loading

    @property
    def _checkpoint_id(self) -> str:
        """Equal for a model and a buffer that were saved at the same moment of the same run."""
        return f"{self._learn_id}:{self._lifetime_steps}"

    def record_env_wrappers(self) -> None:
        """Record what lies between the env and the network, for use without the env."""
        if self.env is not None:
            transposer = unwrap_vec_wrapper(self.env, VecTransposeImage)
            self.transposes_images = transposer is not None and not transposer.skip
            self.env_description = describe_env(self.env)
        if self._vec_normalize_env is not None and not (self._is_resuming and self.normalization):
            self.normalization = Normalization.from_normalizer(self._vec_normalize_env)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model. A file already at ``path`` stays until the new one is complete."""
        self.record_env_wrappers()
        # The archive's own CRC covers each member, so torch's second one would only cost time.
        without_inner_crc = serialization_config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        with atomic_write(path, ".zip") as stream, without_inner_crc:
            super().save(stream, exclude, include)

    def save_for_inference(self, path: File) -> None:
        """Save a quarter-size file for ``load``, without the target network, the optimizer's state or recent steps."""
        self._saves_for_inference = True
        try:
            self.save(path, exclude=("_last_obs", "_last_original_obs", "ep_info_buffer", "ep_success_buffer"))
        finally:
            self._saves_for_inference = False

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        return remove_training_state(parameters) if self._saves_for_inference else parameters

    def save_replay_buffer(self, path: File) -> None:
        buffer = self._restore_replay_buffer()
        with atomic_write(path, ".pkl") as stream, ZipFile(stream, "w") as archive:
            write_buffer(archive, buffer, self._checkpoint_id)

    def save_checkpoint(self, path: str | Path) -> None:
        """Save the model and its buffer as one file, which both ``load`` and ``load_replay_buffer`` read."""
        buffer = self._restore_replay_buffer()
        with atomic_write(path, ".zip") as stream:
            self.save(stream)
            with ZipFile(stream, "a") as archive:
                write_buffer(archive, buffer, self._checkpoint_id)

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        _allow_dqn: bool = False,
        **kwargs: Any,
    ) -> Self:
        """``DQN.load``. The next ``learn`` resumes the saved run."""
        file = resolve_load_path(path, ".zip")
        attributes = read_saved_attributes(file, _allow_dqn)
        overrides = check_overrides(cls, attributes, custom_objects or {}, kwargs)
        check_archive(file, attributes, overrides)
        if env is not None and (normalization := overrides.get("normalization", read_normalization(attributes))):
            env = normalization.apply_if_unfitted(cls._wrap_env(env))
        custom_objects = get_unpickling_replacements(overrides, kwargs)
        kwargs |= derive_overrides(attributes, overrides)
        model = super().load(file, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if callable(overrides.get("exploration_schedule")):
            model.exploration_schedule = overrides["exploration_schedule"]
        model._is_resuming, model._loaded_path = True, file.resolve() if isinstance(file, Path) else None
        return model

    @classmethod
    def from_dqn(cls, path_or_model: File | DQN, env: GymEnv | None = None, **kwargs: Any) -> Self:
        """
        Convert SB3's ``DQN`` into a model with a dueling head and the same Q-values, which ``learn`` trains further.

        :param path_or_model: A saved ``DQN``, or a live one, which is left unchanged
        :param env: By default the live model's
        :param kwargs: As for ``load``
        """
        if isinstance(path_or_model, DQN):
            env = path_or_model.get_env() if env is None else env
            kwargs.setdefault("device", path_or_model.device)
            stream = io.BytesIO()
            path_or_model.save(stream)
            path_or_model = stream
        return cls.load(path_or_model, env, _allow_dqn=True, **kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        parameters: Any = load_path_or_dict
        if not isinstance(parameters, dict):
            file = resolve_load_path(load_path_or_dict, ".zip")
            verify_checksums(file)
            parameters = load_from_zip_file(file, device=device, load_data=False)[1]
        if "policy.optimizer" in parameters:
            state = migrate_optimizer_state(parameters["policy.optimizer"], self.policy.optimizer, self.q_net)
            parameters = parameters | {"policy.optimizer": state}
        self._engine.flush()
        parameters = restore_target_network(parameters) if exact_match else parameters
        super().set_parameters(parameters, exact_match, device)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Load a buffer saved by this class or by SB3's ``DQN``. It takes on this model's settings."""
        # Another class is unpickled, and the model's current buffer only says what fits.
        empty_buffer = None if is_compact_buffer_class(self.replay_buffer_class) else self.replay_buffer
        empty_buffer = self._create_buffer() if empty_buffer is None else empty_buffer
        self.replay_buffer = load_buffer(path, empty_buffer, self.env, truncate_last_traj)
        self._get_replay().set_rng(self._replay_rng)

    def _restore_replay_buffer(self) -> ReplayBuffer:
        """A loaded model's buffer is read only when it is needed, so that a model that predicts allocates none."""
        if self.replay_buffer is None:
            self.replay_buffer = self._create_buffer()
        model_path = self._loaded_path if self.replay_buffer.size() == 0 else None
        if model_path and (file := find_buffer_file(model_path, self._checkpoint_id)):
            try:
                self.load_replay_buffer(file)
                print(f"Resuming with the replay buffer in {file}.")
            except MismatchError as mismatch:
                print(mismatch)
        self._loaded_path = None
        return self.replay_buffer

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TRANSIENT_ATTRIBUTES]

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves out the open files and contexts of a running ``learn``."""
        state = {name: value for name, value in vars(self).items() if name not in ("learn_scope", "_calibrator")}
        state |= {"_logger": Logger(None, []), "_custom_logger": False, "_is_collecting": False}
        # The copied env may be a step ahead of `_last_obs`, and an emulator is not copied with its state.
        state["_env_activity"] = EnvActivity([], [])
        return state | {"env": self.env and DisassembledEnv.from_env(self.env), "_vec_normalize_env": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, env=state["env"] and state["env"].assemble())
        self._vec_normalize_env = unwrap_vec_normalize(self.env) if self.env else None
