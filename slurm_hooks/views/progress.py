"""One line of progress that rewrites itself on a terminal, and stays out of a log."""

from __future__ import annotations

import os
import time
from typing import TextIO

from slurm_hooks.text import one_line

_ERASE_LINE = "\r\x1b[K"


class ProgressLine:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._started = time.monotonic()

    def show(self, text: str) -> None:
        if self._stream.isatty():
            width = os.get_terminal_size(self._stream.fileno()).columns or 80
            self._write(one_line(f"[{time.monotonic() - self._started:.0f} s] {text}", max(width - 1, 10)))

    def clear(self) -> None:
        if self._stream.isatty():
            self._write("")

    def _write(self, line: str) -> None:
        self._stream.write(_ERASE_LINE + line)
        self._stream.flush()
