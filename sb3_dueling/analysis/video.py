"""A video of an episode, beside the network's state values, advantages, and saliency or feature attribution."""

import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import imageio_ffmpeg
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from sb3_dueling.analysis.formatting import format_number

_HEIGHT, _TOP, _PANEL_HEIGHT, _MARGIN, _CHART_WIDTH = 512, 64, 420, 24, 440
_FEATURES_WIDTH, _FEATURE_ROW_HEIGHT, _FEATURES_HEADER_HEIGHT, _SMALL_PANEL_HEIGHT = 520, 26, 34, 280
_TRACE_STEPS, _TRACE_HEIGHT = 200, 130
_BACKGROUND_COLOR, _TEXT_COLOR, _BORDER_COLOR = (255, 255, 255), (28, 36, 48), (200, 206, 214)
_BLUE, _ORANGE, _GRAY = (0, 114, 178), (213, 94, 0), (150, 160, 172)
# Saliency is drawn on a dimmed gray screen, so it takes bright colors.
_SALIENCY_COLORS = ((30, 150, 220), (220, 120, 10))
_DIMMING_TABLE = (255 * np.linspace(0, 1, 256) ** 1.8).astype(np.uint8)


class FeatureTrace(NamedTuple):
    """
    :param values: Of shape ``(steps, features)``; NaN for a feature that is an array
    :param contributions: To V and to the advantage, of shape ``(2, steps, features)``
    """

    names: Sequence[str]
    values: np.ndarray
    contributions: np.ndarray


@dataclass
class Trajectory:
    """
    :param value: V at each step
    :param advantages: A at each step, for each action; ``-inf`` for an illegal one
    :param action_indices: The column of the action taken at each step
    :param action_names: One for each column
    :param is_dueling: Without a dueling head, V is the best Q-value
    :param screen_shape: Of the rendered frames, or None if the env cannot render
    :param saliency: For each saliency panel's title, a map for each step
    :param features: The attribution, for observations that are not one image
    """

    value: np.ndarray
    advantages: np.ndarray
    action_indices: np.ndarray
    action_names: Sequence[str]
    is_dueling: bool
    screen_shape: tuple[int, ...] | None
    saliency: dict[str, np.ndarray]
    features: FeatureTrace | None = None


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


def _shorten_text(text: str, size: int, width: int) -> str:
    text = " ".join(text.split())[:100]
    while _load_font(size).getlength(text) > width:
        text = text[:-2] + "…"
    return text


@lru_cache(maxsize=4096)
def _rasterize_text(text: str, size: int) -> np.ndarray:
    font = _load_font(size)
    mask = Image.new("L", (int(font.getlength(text)) + 2, size + size // 3))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return np.asarray(mask)[..., None] / np.float32(255)


def _draw_text(canvas: np.ndarray, text: str, x: int, y: int, size: int = 15, align_right: bool = False) -> None:
    mask = _rasterize_text(text, size)
    left = max(x - mask.shape[1], 0) if align_right else x
    area = canvas[y : y + mask.shape[0], left : left + mask.shape[1]]
    mask = mask[: area.shape[0], : area.shape[1]]
    area[:] = area * (1 - mask) + mask * _TEXT_COLOR


def _blur_saliency(saliency: np.ndarray) -> np.ndarray:
    """Raw gradients are speckled at the scale of single pixels."""
    return cv2.GaussianBlur(saliency, (0, 0), 1.5)


class _FeaturePanel:
    """A row for each feature: its name, its value, and a bar for each of its two contributions."""

    _NAME_WIDTH, _VALUE_RIGHT, _BAR_CENTERS, _BAR_LENGTH = 160, 250, (325, 458), 60

    def __init__(self, trace: FeatureTrace, top: int) -> None:
        self.trace, self.top = trace, top
        self.bottom = top + len(trace.names) * _FEATURE_ROW_HEIGHT
        self.limits = [float(np.quantile(np.abs(values).max(1), 0.9)) or 1.0 for values in trace.contributions]
        self.magnitudes = np.abs(trace.values).max(0)
        self.is_integer = (trace.values == trace.values.round()).all(0) & (self.magnitudes < 1e9)

    def draw_background(self, canvas: np.ndarray) -> None:
        _draw_text(canvas, "Features", _MARGIN, self.top - _FEATURES_HEADER_HEIGHT, 18)
        for row, name in enumerate(self.trace.names):
            _draw_text(
                canvas, _shorten_text(name, 15, self._NAME_WIDTH), _MARGIN, self.top + row * _FEATURE_ROW_HEIGHT + 3
            )
        for title, center, limit in zip(("Effect on V", "Effect on A"), self._BAR_CENTERS, self.limits, strict=True):
            x = _MARGIN + center
            cv2.line(canvas, (x, self.top), (x, self.bottom), _BORDER_COLOR)
            for text, y, size in ((title, self.top - 31, 15), (f"±{format_number(limit)}", self.bottom + 3, 13)):
                _draw_text(canvas, text, x - int(_load_font(size).getlength(text)) // 2, y, size)

    def draw_step(self, canvas: np.ndarray, step: int) -> None:
        for row, value in enumerate(self.trace.values[step]):
            y = self.top + row * _FEATURE_ROW_HEIGHT
            text = f"{value:z,.0f}" if self.is_integer[row] else format_number(value, self.magnitudes[row])
            _draw_text(canvas, text, _MARGIN + self._VALUE_RIGHT, y + 3, align_right=True)
            for index, color in enumerate((_BLUE, _ORANGE)):
                fraction = np.clip(self.trace.contributions[index, step, row] / self.limits[index], -1, 1)
                x = _MARGIN + self._BAR_CENTERS[index]
                corner = (x + round(fraction * self._BAR_LENGTH), y + _FEATURE_ROW_HEIGHT - 5)
                cv2.rectangle(canvas, (x, y + 5), corner, color, -1)


class _FrameRenderer:
    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory = trajectory
        titles = (list(trajectory.saliency) or ["Environment"]) if trajectory.screen_shape else []
        height, width = trajectory.screen_shape[:2] if trajectory.screen_shape else (1, 1)
        # The features are listed beneath a smaller screen.
        max_width, max_height = (_FEATURES_WIDTH, _SMALL_PANEL_HEIGHT) if trajectory.features else (630, _PANEL_HEIGHT)
        scale = min(max_height / height, max_width / width)
        self.panel_size = (round(width * scale), round(height * scale))
        self.panel_lefts = [_MARGIN + index * (self.panel_size[0] + _MARGIN) for index in range(len(titles))]
        left = _MARGIN + len(titles) * (self.panel_size[0] + _MARGIN)
        bottom, self.feature_panel = _HEIGHT, None
        if trajectory.features:
            top = _TOP + (self.panel_size[1] + _MARGIN + _FEATURES_HEADER_HEIGHT if titles else 0)
            self.feature_panel = _FeaturePanel(trajectory.features, top)
            left, bottom = _FEATURES_WIDTH + 3 * _MARGIN, max(self.feature_panel.bottom + 2 * _MARGIN, _HEIGHT)
        # The encoder's blocks are 16 pixels wide.
        self.size = (-(-(left + _CHART_WIDTH + _MARGIN) // 16) * 16, -(-bottom // 16) * 16)
        self.right = self.size[0] - _MARGIN
        self.bars_left, self.bars_top = left + 140, _TOP + _TRACE_HEIGHT + 76
        self.row_height = min((_TOP + _PANEL_HEIGHT - 18 - self.bars_top) / len(trajectory.action_names), 40)

        # Scales are fixed for the whole video, so that frames can be compared.
        low, high = float(trajectory.value.min()), float(trajectory.value.max())
        padding = (high - low or abs(high) or 1.0) * 0.05
        self.value_range = (low - padding, high + padding)
        # V may vary little around a large mean, so its digits follow the range.
        self.value_magnitude = min(max(abs(low), abs(high)), 10 * (high - low) or np.inf)
        levels = {level: format_number(level, self.value_magnitude) for level in (low, (low + high) / 2, high)}
        self.trace_left = left + 8 + int(max(map(_load_font(13).getlength, levels.values())))
        legal_advantages = trajectory.advantages[np.isfinite(trajectory.advantages)]
        self.advantage_limit = float(np.quantile(np.abs(legal_advantages), 0.9)) or 1.0
        self.saliency_limits = [
            float(np.quantile([_blur_saliency(saliency).max() for saliency in maps[::8]], 0.6)) or 1.0
            for maps in trajectory.saliency.values()
        ]

        self.background = canvas = np.full((*self.size[::-1], 3), _BACKGROUND_COLOR, np.uint8)
        if self.feature_panel:
            self.feature_panel.draw_background(canvas)
        for title, x in zip(titles, self.panel_lefts, strict=True):
            _draw_text(canvas, title, x, _TOP - 34, 18)
        _draw_text(canvas, "State value V(s)" if trajectory.is_dueling else "Best Q-value", left, _TOP - 34, 18)
        _draw_text(
            canvas,
            "Advantage A(s, a)" if trajectory.is_dueling else "Q-value minus the best",
            left,
            self.bars_top - 34,
            18,
        )
        cv2.rectangle(canvas, (self.trace_left, _TOP), (self.right, _TOP + _TRACE_HEIGHT), _BORDER_COLOR)
        for level, text in levels.items():
            y = int(self._get_trace_y(np.array(level)))
            cv2.line(canvas, (self.trace_left, y), (self.right, y), (232, 236, 240))
            _draw_text(canvas, text, self.trace_left - 5, y - 8, 13, align_right=True)
        _draw_text(canvas, f"last {_TRACE_STEPS} steps", self.trace_left, _TOP + _TRACE_HEIGHT + 5, 13)
        for row, name in enumerate(trajectory.action_names if self.row_height >= 8 else ()):
            size = int(min(self.row_height - 1, 15))
            text, y = _shorten_text(name, size, self.bars_left - left), self._get_row_y(row + 0.5) - size * 2 // 3
            _draw_text(canvas, text, self.bars_left - 8, y, size, align_right=True)
        self.zero_x, bottom = (self.bars_left + self.right) // 2, self._get_row_y(len(trajectory.action_names))
        cv2.line(canvas, (self.zero_x, self.bars_top), (self.zero_x, bottom), _BORDER_COLOR)
        _draw_text(canvas, format_number(-self.advantage_limit), self.bars_left, bottom + 3, 13)
        _draw_text(canvas, "0", self.zero_x - 4, bottom + 3, 13)
        _draw_text(
            canvas, format_number(self.advantage_limit, signed=True), self.right, bottom + 3, 13, align_right=True
        )
        _draw_text(canvas, "taken", self.right, self.bars_top - 29, 13, align_right=True)
        cv2.rectangle(canvas, (self.right - 56, self.bars_top - 26), (self.right - 46, self.bars_top - 16), _ORANGE, -1)

    def _get_trace_y(self, values: np.ndarray) -> np.ndarray:
        low, high = self.value_range
        return _TOP + _TRACE_HEIGHT * (high - values) / (high - low)

    def _get_row_y(self, row: float) -> int:
        return round(self.bars_top + row * self.row_height)

    def _render_panels(self, screen: np.ndarray, step: int) -> Iterator[np.ndarray]:
        if not self.trajectory.saliency:
            yield cv2.resize(screen, self.panel_size, interpolation=cv2.INTER_AREA)
            return
        gray = cv2.LUT(cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY), _DIMMING_TABLE)
        dimmed = cv2.cvtColor(cv2.resize(gray, self.panel_size, interpolation=cv2.INTER_NEAREST), cv2.COLOR_GRAY2RGB)
        for maps, limit, color in zip(
            self.trajectory.saliency.values(), self.saliency_limits, _SALIENCY_COLORS, strict=False
        ):
            # A map above the shared limit is scaled by its own peak, since clipping it would hide the sprites.
            blurred = _blur_saliency(maps[step])
            overlay = ((blurred / max(limit, blurred.max()))[..., None] ** 2 * color).astype(np.uint8)
            yield cv2.add(dimmed, cv2.resize(overlay, self.panel_size))

    def render(self, step: int, screen: np.ndarray | None) -> np.ndarray:
        trajectory, canvas = self.trajectory, self.background.copy()
        for left, panel in zip(
            self.panel_lefts, () if screen is None else self._render_panels(screen, step), strict=False
        ):
            canvas[_TOP : _TOP + panel.shape[0], left : left + panel.shape[1]] = panel
            cv2.rectangle(canvas, (left, _TOP), (left + panel.shape[1], _TOP + panel.shape[0]), _BORDER_COLOR)

        if self.feature_panel:
            self.feature_panel.draw_step(canvas, step)

        recent = trajectory.value[max(step - _TRACE_STEPS, 0) : step + 1]
        xs = self.right - (self.right - self.trace_left) * np.arange(len(recent))[::-1] / _TRACE_STEPS
        points = (np.stack([xs, self._get_trace_y(recent)], axis=1) * 16).astype(np.int32)
        cv2.polylines(canvas, [points], False, _BLUE, 2, cv2.LINE_AA, shift=4)
        cv2.circle(canvas, points[-1].tolist(), 64, _BLUE, -1, cv2.LINE_AA, shift=4)
        text = format_number(trajectory.value[step], self.value_magnitude)
        _draw_text(canvas, text, self.right, _TOP - 34, 18, align_right=True)
        _draw_text(canvas, f"step {step:,}", self.right, _TOP + _TRACE_HEIGHT + 5, 13, align_right=True)

        for row, advantage in enumerate(np.clip(trajectory.advantages[step] / self.advantage_limit, -1, 1)):
            if trajectory.advantages[step, row] == -np.inf:
                if self.row_height >= 16:
                    _draw_text(canvas, "illegal", self.zero_x + 8, self._get_row_y(row + 0.5) - 8, 12)
                continue
            end_x = self.zero_x + round(advantage * (self.right - self.zero_x))
            color = _ORANGE if row == trajectory.action_indices[step] else _GRAY
            cv2.rectangle(
                canvas,
                (self.zero_x - 1, self._get_row_y(row + 0.15)),
                (end_x + 1, self._get_row_y(row + 0.85)),
                color,
                -1,
            )
            if self.row_height >= 16:  # A long bar is clipped, so its label is on the other side of zero.
                text = format_number(trajectory.advantages[step, row], self.advantage_limit, signed=True)
                x = self.zero_x + (-8 if advantage >= 0 else 8)
                _draw_text(canvas, text, x, self._get_row_y(row + 0.5) - 8, 12, align_right=advantage >= 0)
        return canvas


def write_video(
    path: Path, trajectory: Trajectory, screens: Iterator[np.ndarray | None], fps: float
) -> tuple[int, int]:
    """Return its width and height."""
    renderer = _FrameRenderer(trajectory)
    options = ["-preset", "veryfast", "-crf", "24", "-movflags", "+faststart"]
    encoder = imageio_ffmpeg.write_frames(path, renderer.size, fps=fps, quality=None, output_params=options)
    encoder.send(None)
    try:
        for step, screen in enumerate(screens):
            encoder.send(renderer.render(step, screen))
    finally:
        encoder.close()
    return renderer.size


def write_gif(video_path: Path, gif_path: Path, seconds: float) -> None:
    """The start of a video, small enough for a README."""
    filters = "fps=10,scale=640:-1:flags=area,split[a][b];[a]palettegen=32[p];[b][p]paletteuse=dither=none"
    command = [
        imageio_ffmpeg.get_ffmpeg_exe(),
        "-y",
        "-v",
        "error",
        "-t",
        str(seconds),
        "-i",
        str(video_path.resolve()),
    ]
    subprocess.run([*command, "-filter_complex", filters, str(gif_path.resolve())], check=True)
