"""Finds the frames of an observation that are stored already."""

from collections.abc import Callable

import numpy as np

#: The id of the frame of zeros, which is never freed
BLANK_ID = 0
ID_DTYPE = np.int32


class FrameMatcher:
    """
    Compares each frame with the blank frame, the env's previous observation and the earlier frames of its own.

    Only equal bytes match, so nothing is assumed about stacking, padding or episodes. Frames are held as ``bytes``,
    whose comparison stops at the first difference, and only those that miss their predicted match are copied.

    :param frame_size: Bytes in one frame
    """

    def __init__(self, n_envs: int, frames_per_observation: int, frame_size: int) -> None:
        # An env's slots hold the blank frame, the previous observation and the current one.
        self._previous = slice(1, 1 + frames_per_observation)
        self._current = slice(self._previous.stop, self._previous.stop + frames_per_observation)
        self._frames = np.empty((n_envs, self._current.stop), object)
        self._frames.fill(bytes(frame_size))
        self._ids = np.full(self._frames.shape, BLANK_ID, ID_DTYPE)
        #: The frames in one observation of every env
        self.frames_per_step = n_envs * frames_per_observation
        self._slices = [slice(index * frame_size, (index + 1) * frame_size) for index in range(self.frames_per_step)]

    def match_frames(
        self, observations: np.ndarray, predicted_slots: np.ndarray, add_frames: Callable[[list[bytes]], list[int]]
    ) -> np.ndarray:
        """
        Return the id of each frame, in shape ``(n_envs, frames)``.

        :param observations: One an env, C-contiguous
        :param predicted_slots: For each frame, the slot to try first. Updated in place; it affects only the speed.
        :param add_frames: Stores the frames that have no match, and returns their ids
        """
        frames, ids = self._frames.take(predicted_slots, axis=1), self._ids.take(predicted_slots, axis=1)
        views = list(map(observations.data.cast("B").__getitem__, self._slices))
        # Unlike `==`, `startswith` compares a memoryview with memcmp.
        is_predicted = map(bytes.startswith, frames.ravel().tolist(), views, strict=True)
        if missed := [index for index, is_match in enumerate(is_predicted) if not is_match]:
            missed_frames = np.array([views[index].tobytes() for index in missed], object)
            envs, planes = np.divmod(missed, len(predicted_slots))
            own_slots = planes + self._current.start
            frames[envs, planes] = missed_frames
            self._frames[:, self._current], self._ids[:, self._current] = frames, ids
            slots = (self._frames.take(envs, axis=0) == missed_frames[:, None]).argmax(axis=1)
            is_new = slots == own_slots
            new_ids = add_frames(missed_frames[is_new].tolist())
            self._ids[envs[is_new], slots[is_new]] = new_ids
            ids[envs, planes] = self._ids[envs, slots]
            # A few misses of stored frames come from episode starts. Many indicate a wrong prediction.
            if 2 * (len(missed) - len(new_ids)) > len(frames):
                self._update_prediction(predicted_slots, planes, slots)
        self._frames[:, self._previous], self._ids[:, self._previous] = frames, ids
        return ids

    def _update_prediction(self, predicted_slots: np.ndarray, planes: np.ndarray, slots: np.ndarray) -> None:
        """For each frame, predict the slot of the previous observation that matched in the most envs."""
        match_counts = np.zeros((len(predicted_slots), self._current.stop), np.intp)
        np.add.at(match_counts, (planes, slots), 1)
        match_counts[np.arange(len(predicted_slots)), predicted_slots] = len(self._frames) - match_counts.sum(axis=1)
        match_counts = match_counts[:, self._previous]
        np.copyto(predicted_slots, match_counts.argmax(axis=1) + self._previous.start, where=match_counts.any(axis=1))
