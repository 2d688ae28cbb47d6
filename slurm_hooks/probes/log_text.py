"""Kernel logs saved as text by dmesg, journalctl or syslog, or copied from /dev/kmsg."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from functools import lru_cache

from slurm_hooks.probes.kernel_tally import Tally
from slurm_hooks.probes.kmsg import unescape

_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S*"
_SYSLOG_TIME = rf"(?:(?:\S+ +)?{_ISO_TIME}|\S+ +\d\d? +\d\d:\d\d:\d\d\S*|\d{{10}}\.\d+)"
_BRACKETED_TIME = r"\[ *(?:<? *\+?\d+\.\d+[^\]]{0,30}|[^\]]{0,30}\d\d:\d\d[^\]]{0,30})\]"
# What dmesg can put before a message: the priority, its names, a time, and the caller's id.
_STAMPS = rf"(?:<[0-7]>)?(?:kern *: *\w+ *: *)?(?:(?:{_BRACKETED_TIME}|{_ISO_TIME}) *)?(?:\[ *[TC]\d+\] *)?"
_PASTED = r"[\s>\"']*(?:[\w./-]+: ?(?=[\[A-Z\d]))?"  # indent or quote; grep's file name, pdsh's node name
_SYSLOG_HEADER = rf"(?:<[0-7]>\d? ?)?(?:{_SYSLOG_TIME}|{_BRACKETED_TIME})(?: +[^\s:]+){{0,2}} +"
_KERNEL_PREFIX = re.compile(
    rf"\s*{_STAMPS}|\s*[0-7],\d+,\d+,[^;]*;"
    rf"|{_PASTED}(?:{_SYSLOG_HEADER})?kernel(?:: *| (?:- ){{3}} *){_STAMPS}"
    rf"|{_PASTED}(?=[\[<]|kern|\d{{4}}-){_STAMPS}|[\s>\"']+"
)
_LOG_LINE = re.compile(
    rf"^{_PASTED}(?:(?:<\d+>)?{_BRACKETED_TIME} |<\d+>\S|\d+,\d+,\d+,[^;\n]*;|kern *: *\w+ *:|kernel: "
    rf"|\d{{4}}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{{6}}\S+ |{_SYSLOG_TIME}(?: +[^\s:]+){{1,2}} +[\w./()-]+(?:\[\d+\])?: "
    r"|NVRM[: ]|nvidia-nvswitch\d+: |Linux version \d|-- No entries --)",
    re.MULTILINE,
)
_MESSAGE_START = re.compile(r"NVRM|nvidia-nvswitch|efa [0-9a-f]{4}:")
_MAX_PREFIX = 200
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_SAME_SHAPE = bytes.maketrans(b"123456789", b"000000000")


def looks_like_a_log(start: str) -> bool:
    return any(_LOG_LINE.match(line[:_MAX_PREFIX]) for line in start.splitlines())


def add_lines(lines: Iterable[str], tally: Tally) -> int:
    """Count the kernel's own messages. Returns how many Xid lines had some other writer."""
    passed_over = 0
    for line in lines:
        start = line.find("NVRM", 0, _MAX_PREFIX)
        if start < 0:
            found = _MESSAGE_START.search(line, 0, _MAX_PREFIX)
            if not found:
                if tally.in_mid_message and line.strip():
                    tally.continue_with(line.strip(), "")
                continue
            start = found.start()
        prefix, message = line[:start], line[start:]
        # The priority that opens a line tells who wrote it. Later digits only vary the time.
        if _is_kernel_prefix(prefix[:3], prefix[3:].encode().translate(_SAME_SHAPE)):
            if "\\x" in message and prefix.endswith(";"):
                message = unescape(message)
            tally.add(message, prefix)
        elif "Xid (" in message:
            passed_over += 1
    return passed_over


@lru_cache(maxsize=4096)
def _is_kernel_prefix(opening: str, shape: bytes) -> bool:
    return _KERNEL_PREFIX.fullmatch(opening + shape.decode()) is not None


def seconds_in(prefix: str) -> float | None:
    """The time in a line's prefix. Only differences between times are meaningful."""
    try:
        if match := re.search(r"(\d{4})-(\d\d)-(\d\d)[T ](\d\d):(\d\d):(\d\d)", prefix):
            year, month, day, *clock = map(int, match.groups())
        elif match := re.search(r"([A-Z][a-z]{2}) +(\d\d?) (\d\d):(\d\d):(\d\d)(?: (\d{4}))?", prefix):
            day, *clock, year = (int(part or 2000) for part in match.groups()[1:])  # syslog has no year
            month = _MONTHS.index(match[1]) // 3 + 1
        elif match := re.match(r"\s*\d+,\d+,(\d+),", prefix):
            return int(match[1]) / 1e6
        else:
            match = re.search(r"\d+\.\d+", prefix)
            return float(match[0]) if match else None
        midnight = datetime(year, month, day, tzinfo=timezone.utc).timestamp()
    except ValueError:
        return None
    return midnight + clock[0] * 3600 + clock[1] * 60 + clock[2]
