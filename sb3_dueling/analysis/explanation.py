"""Shows what a trained agent learned, as a video and a page."""

import inspect
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dueling.analysis import explanation_plots, pages, video
from sb3_dueling.analysis.attribution import Feature, Steps, attribute_features, compute_baseline, list_features
from sb3_dueling.analysis.baselines import normalize_by_human
from sb3_dueling.analysis.names import get_action_names, get_feature_names
from sb3_dueling.analysis.progress_bars import create_progress_bar
from sb3_dueling.analysis.recorder import Recorder, stack_steps
from sb3_dueling.analysis.saliency_maps import saliency
from sb3_dueling.analysis.statistics import compute_estimate
from sb3_dueling.analysis.values import ValueReport, get_gamma, get_step_limit, measure_values
from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.envs.inspection import is_atari
from sb3_dueling.networks import DuelingQNetwork, split_values
from sb3_dueling.progress import format_train_freq
from sb3_dueling.zoo.runs import TrainedRun, open_run

_ATARI_FPS, _MIN_FPS, _MAX_FPS, _TARGET_VIDEO_SECONDS = 15, 4, 30, 20
_SALIENCY_BATCH_SIZE, _MAX_ENVS = 64, 16
_MAX_TABLE_ROWS, _MAX_VIDEO_FEATURES = 32, 12
_HIDDEN_SETTINGS = ("verbose", "device", "tensorboard_log", "stats_window_size", "policy", "env", "train_freq")


class _FeatureRow(NamedTuple):
    """The means, over the sampled steps, of a feature's absolute contributions."""

    name: str
    value: float
    advantage: float


class _ActionRow(NamedTuple):
    name: str
    taken_fraction: float
    legal_fraction: float


def _get_feature_values(env: VecEnv, features: Sequence[Feature], steps: Steps) -> np.ndarray:
    """In the env's own units, with the shape ``(steps, features)``. NaN for a feature that is an array."""
    observations = steps.observations
    if (normalizer := unwrap_vec_normalize(env)) is not None:
        observations = normalizer.unnormalize_obs(observations)
    missing = np.full(len(steps.q_values), np.nan)
    return np.stack([missing if feature.column is None else feature.select(observations) for feature in features], 1)


def _explain_features(
    model: DuelingDoubleDQN, recorder: Recorder, features: Sequence[Feature], video_steps: Steps
) -> tuple[dict[str, object], video.FeatureTrace]:
    """The page's context, from the sampled steps, and the video's trace of the most influential features."""
    sample = stack_steps(recorder.sampled_steps)
    baselines = [compute_baseline(feature, sample.observations) for feature in features]
    attribution = attribute_features(model, sample, features, baselines)
    importance = np.abs(attribution).mean(1)
    # V and the advantage differ in scale, so features are ranked by their share of each.
    shares = importance / np.maximum(importance.sum(1, keepdims=True), np.finfo(float).tiny)
    ranking = np.argsort(-shares.sum(0), kind="stable")
    names, values = [feature.name for feature in features], _get_feature_values(recorder.env, features, sample)
    plots = [
        explanation_plots.plot_dependence(names, values, attribution.value, "Contribution to V", pages.COLORS[0]),
        explanation_plots.plot_dependence(names, values, attribution.advantage, "Contribution to A", pages.COLORS[3]),
    ]
    context = {
        "rows": [_FeatureRow(names[index], *importance[:, index]) for index in ranking[:_MAX_TABLE_ROWS]],
        "count": len(features),
        "step_count": len(sample.q_values),
        "plots": [plot for plot in plots if plot is not None],
    }
    indices = sorted(ranking[:_MAX_VIDEO_FEATURES])
    shown = [features[index] for index in indices]
    trace = video.FeatureTrace(
        [feature.name for feature in shown],
        _get_feature_values(recorder.env, shown, video_steps),
        np.stack(attribute_features(model, video_steps, shown, [baselines[index] for index in indices])),
    )
    return context, trace


def _list_action_rows(recorder: Recorder, names: Sequence[str]) -> list[_ActionRow]:
    """The most frequent actions, in the env's order."""
    step_count = recorder.action_counts.sum()
    return [
        _ActionRow(names[index], recorder.action_counts[index] / step_count, recorder.legal_counts[index] / step_count)
        for index in sorted(np.argsort(-recorder.action_counts, kind="stable")[:_MAX_TABLE_ROWS].tolist())
    ]


def _compute_saliency(model: DQN, images: np.ndarray, is_dueling: bool, progress: bool) -> dict[str, np.ndarray]:
    starts = create_progress_bar(progress, range(0, len(images), _SALIENCY_BATCH_SIZE), desc="Saliency", unit="batch")
    batches = [saliency(model, images[start : start + _SALIENCY_BATCH_SIZE]) for start in starts]
    titles = ("Value saliency", "Advantage saliency") if is_dueling else ("Saliency of the best Q-value",)
    return {title: np.concatenate([batch[index] for batch in batches]) for index, title in enumerate(titles)}


def _choose_frame_rate(env: VecEnv, episode_length: int) -> float:
    if is_atari(env):
        return _ATARI_FPS
    # Without a rate of its own, a short episode is slowed down until its numbers can be read.
    env_rate: Any = env.metadata.get("render_fps")
    return env_rate or min(max(episode_length // _TARGET_VIDEO_SECONDS, _MIN_FPS), _MAX_FPS)


def _get_settings(run: TrainedRun) -> dict[str, object]:
    parameters = inspect.signature(DQN if run.is_converted else DuelingDoubleDQN).parameters
    names = [name for name in parameters if name not in _HIDDEN_SETTINGS and not name.startswith("_")]
    settings = {name: getattr(run.model, name) for name in [*names, "n_envs"]}
    settings |= run.directory.config if run.directory else {}
    settings |= {"train_freq": format_train_freq(run.model.train_freq), "env_kwargs": run.get_env_kwargs()}
    if run.model.policy_kwargs.get("histogram_bins"):
        settings["loss"] = "HL-Gauss"
    return {name: value for name, value in sorted(settings.items()) if value is not None and value != {}}


def _get_algorithm_name(run: TrainedRun, is_dueling: bool) -> str:
    return (
        "SB3's DQN"
        if run.is_converted
        else " ".join(["Dueling"] * is_dueling + ["Double"] * run.model.double_q + ["DQN"])
    )


def explain(
    run: str | Path | DQN,
    output: str | Path,
    env_id: str | None = None,
    n_episodes: int = 5,
    video_steps: int = 5000,
    gif_seconds: float = 0,
    seed: int = 0,
    progress: bool = True,
    gym_packages: Sequence[str] = (),
    env_kwargs: dict[str, Any] | None = None,
    load_best: bool = False,
    feature_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    env: GymEnv | None = None,
) -> ValueReport:
    """
    Write ``agent.mp4`` and ``report.html``.

    :param run: A zoo run directory, a model file, or a model on any device; of ``DuelingDoubleDQN`` or SB3's ``DQN``
    :param output: The directory to write to
    :param env_id: ``Id`` or ``module:Id``; by default the one that the run directory or the model records
    :param n_episodes: Episodes to evaluate; the video shows the first
    :param video_steps: The video stops after this many steps. Nothing else depends on it.
    :param gif_seconds: Length of an ``agent.gif`` cut from the video; 0 writes none
    :param seed: Seed of the episodes
    :param progress: Whether to show progress bars
    :param gym_packages: Modules to import, which register envs
    :param env_kwargs: Arguments of the env's constructor, on top of the recorded ones
    :param load_best: Whether to open a run directory's ``best_model.zip``
    :param feature_names: One for each number in an observation; by default the env's attribute ``feature_names``
    :param action_names: One for each action; by default the env's attribute ``action_names``
    :param env: An env that is wrapped as in training, in place of ``env_id``. It is seeded, and is left open.
    """
    if n_episodes < 1 or video_steps < 1:
        raise ValueError(f"n_episodes and video_steps must be >= 1, got {n_episodes} and {video_steps}.")
    if env is not None and (env_id or env_kwargs):
        raise ValueError("env replaces env_id and env_kwargs: pass only one or the other.")
    trained = open_run(run, env_id, gym_packages, env_kwargs, load_best)
    model, output = trained.model, Path(output).resolve()
    with (
        closing(trained.make_env(seed, min(n_episodes, _MAX_ENVS), render=True))
        if env is None
        else nullcontext(trained.use_env(env, seed))
    ) as env:
        action_names, features = (
            get_action_names(env, trained.env_id, action_names),
            list_features(env.observation_space),
        )
        names = get_feature_names(env, trained.env_id, feature_names, [feature.name for feature in features])
        features = [feature._replace(name=name) for feature, name in zip(features, names, strict=True)]
        output.mkdir(parents=True, exist_ok=True)
        with create_progress_bar(progress, desc="Evaluating", unit=" steps") as bar:
            recorder = Recorder(env, video_steps, seed, bar)
            step_limit = get_step_limit(trained.env_id, trained.get_env_kwargs())
            report = measure_values(model, env, n_episodes, step_limit, seed, recorder.record_step)
        is_atari_env, frame_rate = is_atari(env), _choose_frame_rate(env, report.first_episode_length)

    steps = stack_steps(recorder.video_steps[: report.first_episode_length])
    recorder.video_steps.clear()
    is_dueling = isinstance(model.q_net, DuelingQNetwork) and model.q_net.options.dueling
    feature_context, feature_trace = _explain_features(model, recorder, features, steps) if features else (None, None)
    value, advantages = split_values(model.q_net, th.from_numpy(steps.q_values))
    trajectory = video.Trajectory(
        value[:, 0].numpy(),
        advantages.numpy(),
        steps.action_indices,
        action_names,
        is_dueling,
        recorder.screen_shape,
        _compute_saliency(model, steps.observations, is_dueling, progress) if recorder.has_images else {},
        feature_trace,
    )
    frame_indices = create_progress_bar(progress, range(len(value)), desc="Video", unit="frame")
    video_size = video.write_video(
        output / "agent.mp4", trajectory, map(recorder.get_screen, frame_indices), frame_rate
    )
    if gif_seconds > 0:
        video.write_gif(output / "agent.mp4", output / "agent.gif", gif_seconds)

    human_scores = normalize_by_human(trained.env_id, report.scores) if trained.env_id else None
    directory, normalizer = trained.directory, unwrap_vec_normalize(env)
    pages.write_page(
        output / "report.html",
        "explain.html",
        title=trained.env_id or "Custom env",
        algorithm=_get_algorithm_name(trained, is_dueling),
        steps=model.num_timesteps,
        source=type(run).__name__ if isinstance(run, DQN) else Path(run).resolve().name + ", best model" * load_best,
        missing_wrappers=trained.missing_wrappers,
        is_atari=is_atari_env,
        has_normalized_rewards=normalizer is not None and normalizer.norm_reward,
        episode_count=len(report.scores),
        unscored_count=n_episodes - len(report.scores),
        score=compute_estimate([report.scores], np.mean),
        human_score=None if human_scores is None else compute_estimate([100 * human_scores], np.mean),
        report=report,
        gamma=round(get_gamma(model), 6),
        video=output / "agent.mp4",
        video_size=video_size,
        video_step_count=len(value),
        features=feature_context,
        actions=_list_action_rows(recorder, action_names),
        action_count=len(action_names),
        learning_curve=directory and explanation_plots.plot_learning_curve(directory, model.num_timesteps),
        value_plots=explanation_plots.plot_values(report),
        settings=_get_settings(trained),
    )
    return report
