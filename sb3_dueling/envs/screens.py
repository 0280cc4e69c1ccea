"""Turns a step's last two screens into a grayscale frame, with the bytes of ``MaxAndSkipEnv`` and ``WarpFrame``."""

import cv2
import numpy as np
from ale_py import ALEInterface

# Black in every palette, and not drawn in normal play: it stands for MaxAndSkipEnv's initial zeros.
_BLANK_COLOR = 1
_COLOR_COUNT = 256


def warp_screen(screen: np.ndarray, size: int) -> np.ndarray:
    """Convert an RGB or grayscale screen to a grayscale frame of shape ``(size, size, 1)``."""
    return cv2.resize(_convert_to_grayscale(screen), (size, size), interpolation=cv2.INTER_AREA)[:, :, None]


def _convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.shape[2:] == (3,) else image


def _count_bands(height: int, size: int) -> int:
    """
    Return the number of horizontal bands of a screen that can be resized separately, with the same bytes.

    Resizing 210 rows to 84 maps each 5 rows to 2, with exact weights. At another ratio, the screen is one band.
    """
    return height // 5 if 2 * height == 5 * size else 1


def _resize_bands(rows: np.ndarray, indices: np.ndarray, frame_bands: np.ndarray) -> None:
    """Resize the concatenated ``rows`` of the bands at ``indices`` into ``frame_bands``, in one call."""
    _, band_height, width = frame_bands.shape
    resized_rows = cv2.resize(rows, (width, len(indices) * band_height), interpolation=cv2.INTER_AREA)
    frame_bands[indices] = resized_rows.reshape(-1, band_height, width)


class BatchWarper:
    """``warp_screen`` for the successive screens of several emulators, which resizes only the bands that changed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._previous_bands: np.ndarray | None = None

    def warp(self, screens: np.ndarray) -> np.ndarray:
        """Return frames of shape ``(count, size, size)``, which the next call overwrites. ``screens`` is retained."""
        screen_count, height, width = screens.shape[:3]
        band_count = _count_bands(height, self._size)
        bands = _convert_to_grayscale(screens.reshape(-1, *screens.shape[2:])).reshape(screen_count * band_count, -1)
        if self._previous_bands is None:
            self._previous_bands = np.zeros_like(bands)
            self._frame_bands = np.zeros((len(bands), self._size // band_count, self._size), np.uint8)
        (changed,) = (bands != self._previous_bands).any(axis=1).nonzero()
        self._previous_bands = bands
        if len(changed):
            _resize_bands(bands.take(changed, axis=0).reshape(-1, width), changed, self._frame_bands)
        return self._frame_bands.reshape(screen_count, self._size, self._size)


class ObservationPool:
    """Max-pools and warps the observations that an env returns."""

    def __init__(self, screen_shape: tuple[int, ...], dtype: np.dtype | None, size: int) -> None:
        self._screens = np.zeros((2, *screen_shape), dtype)
        self._size = size

    def capture(self, slot: int, observation: np.ndarray, ale: ALEInterface) -> None:
        self._screens[slot] = observation

    def render(self) -> np.ndarray:
        return warp_screen(np.maximum(*self._screens), self._size)


class PalettePool:
    """
    Gives ``ObservationPool``'s result for an RGB game from the emulator's palette indices, which cost no conversion.

    Only the bands that changed since the last step are converted and resized.
    """

    def __init__(self, screen_shape: tuple[int, ...], size: int) -> None:
        height, self._width = screen_shape[:2]
        band_count = _count_bands(height, size)
        self._size = size
        # Each screen as one row per band, in 8-byte words, which compare faster than pixels.
        self._screens = [
            np.full((height, self._width), _BLANK_COLOR, np.uint8).reshape(band_count, -1).view(np.uint64)
        ] * 2
        self._is_stale = np.ones(band_count, bool)
        self._frame_bands = np.zeros((band_count, size // band_count, size), np.uint8)
        # The emulator does not expose its palette, so each color is read from the first screen that shows it.
        self._palette = np.zeros((_COLOR_COUNT, 3), np.uint8)
        self._known_colors = bytes([_BLANK_COLOR])
        self._build_tables()

    def capture(self, slot: int, observation: np.ndarray, ale: ALEInterface) -> None:
        screen = ale.getScreen()
        bands = screen.reshape(len(self._is_stale), -1).view(np.uint64)
        is_changed = np.logical_or.reduce(bands != self._screens[slot], axis=1)
        self._screens[slot] = bands
        self._is_stale |= is_changed
        if bands.compress(is_changed, axis=0).tobytes().translate(None, self._known_colors):
            self._palette[screen] = ale.getScreenRGB()
            self._known_colors = bytes({*self._known_colors, *screen.tobytes()})
            self._build_tables()

    def render(self) -> np.ndarray:
        (stale,) = self._is_stale.nonzero()
        if len(stale):
            self._is_stale.fill(False)
            first, second = [bands.take(stale, axis=0).view(np.uint8).ravel() for bands in self._screens]
            gray = cv2.LUT(second.reshape(-1, self._width), self._gray_of_color)
            (differing,) = (first != second).nonzero()
            gray.put(differing, self._gray_of_pair[first[differing], second[differing]])
            _resize_bands(gray, stale, self._frame_bands)
        return self._frame_bands.reshape(self._size, self._size, 1).copy()

    def _build_tables(self) -> None:
        self._gray_of_pair = _convert_to_grayscale(np.maximum(self._palette[:, None], self._palette))
        self._gray_of_color = self._gray_of_pair.diagonal().copy()
