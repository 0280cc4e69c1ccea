"""Lossless compression of single frames."""

from collections.abc import Iterable

import numpy as np
from lz4.block import compress, decompress

# An LZ4 match reaches at most this far back, so a longer frame cannot match the same position in a dictionary.
_MAX_DICTIONARY_SIZE = 2**16 - 1
_SAMPLE_INTERVAL, _SAMPLE_COUNT = 8, 15


class FrameCodec:
    """
    Converts frames to LZ4 blocks and back. A frame that LZ4 cannot shorten is its own block.

    The dictionary is the median of some early frames, which approximates the background. It is set once, and blocks
    that were encoded before that stay valid, since they do not refer to it.

    :param frame_size: Bytes in one frame
    """

    def __init__(self, frame_size: int) -> None:
        self.frame_size = frame_size
        self.dictionary = b""
        self._samples: list[bytes] = []
        self._observed_count = 0

    def observe_frame(self, frame: bytes) -> bool:
        """Offer ``frame`` as a sample for the dictionary. Return whether this call set the dictionary."""
        if self.dictionary or self.frame_size > _MAX_DICTIONARY_SIZE:
            return False
        self._observed_count += 1
        if self._observed_count % _SAMPLE_INTERVAL == 0:
            self._samples.append(frame)
        if len(self._samples) < _SAMPLE_COUNT:
            return False
        samples = np.frombuffer(b"".join(self._samples), np.uint8).reshape(_SAMPLE_COUNT, -1)
        self.dictionary, self._samples = np.sort(samples, axis=0)[_SAMPLE_COUNT // 2].tobytes(), []
        return True

    def encode(self, frames: Iterable[bytes]) -> list[bytes]:
        size, dictionary = self.frame_size, self.dictionary or None
        return [
            block if len(block := compress(frame, store_size=False, dict=dictionary)) < size else frame
            for frame in frames
        ]

    def decode(self, blocks: Iterable[bytes]) -> list[bytes]:
        size, dictionary = self.frame_size, self.dictionary
        # Positional arguments, since parsing keywords takes a third as long as decoding a frame.
        return [block if len(block) == size else decompress(block, size, False, dictionary) for block in blocks]
