"""Progress bars that suit both a terminal and a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

# A log file keeps every refresh.
_TERMINAL_REFRESH_SECONDS, _LOG_FILE_REFRESH_SECONDS = 0.5, 60.0


def create_progress_bar(is_visible: bool, iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """``options`` are ``tqdm``'s."""
    refresh_seconds = _TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_FILE_REFRESH_SECONDS
    return tqdm(iterable, mininterval=refresh_seconds, disable=not is_visible, **options)
