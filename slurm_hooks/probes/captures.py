"""Turn the files that an operator has saved into snapshots. Their kinds are told apart by content."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import os
import re
import stat
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO

from slurm_hooks.probes import log_text, smi_xml
from slurm_hooks.probes.kernel_messages import MESSAGE_STARTS
from slurm_hooks.probes.kernel_tally import Tally
from slurm_hooks.snapshot import Snapshot
from slurm_hooks.text import counted, describe, encoding_of

MAX_LOG_BYTES = 512 * 2**20  # after decompression
MAX_DOCUMENT_BYTES = 16 * 2**20
KINDS = (
    "a snapshot from `slurm-hooks check --save` or from the ledger, the XML of `nvidia-smi -q -x`, "
    "or a kernel log from dmesg, journalctl, syslog or /dev/kmsg; plain or gzipped"
)
_CHUNK_BYTES = 2**18
_MAX_LINE = 2**16
_COLOUR_CODE = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07\n]*\x07|\(B)")
_XML_START = re.compile(rf"[\s>]*(<[?!][^>]*>\s*)*{smi_xml.ROOT_TAG}")
_SNAPSHOT_MARK = re.compile(r'"kind"\s*:\s*"slurm-hooks snapshot"')
_STRAY = map(chr, (*range(9), 11, 12, *range(14, 32), 127, 0xFEFF, 0x200B))
_REPLACEMENTS = {**dict.fromkeys(_STRAY, ""), "\r\n": "\n", "\r": "\n", "\xa0": " "}


class CaptureError(Exception):
    """A file that cannot be judged. The message names the file and the cause."""


class Captures:
    """Snapshots from files. The kernel logs among them all go into the first snapshot."""

    def __init__(self, timed: Iterable[str]) -> None:
        self.notes: list[str] = []
        self._snapshots: list[Snapshot] = []
        self._tally = Tally({}, timed, log_text.seconds_in)
        self._has_log = False
        self._unread = ""

    def add(self, path: str) -> None:
        """Read one file; `-` is stdin."""
        name = "stdin" if path == "-" else path
        try:
            with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
                info = os.fstat(file.fileno())
                if stat.S_ISREG(info.st_mode) and info.st_size > MAX_LOG_BYTES:
                    raise _too_large(MAX_LOG_BYTES)
                self._read(name, _text_chunks(file))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise CaptureError(f"{name}: the gzip data is damaged or cut short ({error})") from None
        except OSError as error:
            raise CaptureError(describe(error) if error.filename else f"{name}: {describe(error)}") from None
        except ValueError as error:
            raise CaptureError(f"{name}: {error}") from None

    def snapshots(self) -> list[Snapshot]:
        snapshots = self._snapshots or [Snapshot()]
        if self._has_log:
            logged, saved = self._tally.to_json(), snapshots[0].get("kernel", {})
            kinds = {(entry["code"], entry["pci"], entry["detail"]) for entry in logged["entries"]}
            kept = [e for e in saved.get("entries", []) if (e["code"], e["pci"], e["detail"]) not in kinds]
            uuids = {**saved.get("uuids", {}), **logged["uuids"]}
            snapshots[0].kernel = {**saved, "entries": kept + logged["entries"], "uuids": uuids}
            snapshots[0].kernel["unread"] = self._unread or saved.get("unread", "")
        return snapshots

    def _read(self, name: str, chunks: Iterator[str]) -> None:
        start = next(chunks, "")
        if re.search(r"^\s*(<\?xml|<!DOCTYPE|<!ENTITY)", start, re.MULTILINE) and "<!ENTITY" in start:
            raise ValueError(f"XML with entity declarations is refused. Accepted: {KINDS}")
        if not (_has_document(start) or log_text.looks_like_a_log(start)):
            what = "it is none of the kinds accepted" if start.strip() else "it is empty"
            raise ValueError(f"{what}. Accepted: {KINDS}")
        passed_over: Counter[str] = Counter()
        for text in self._without_documents(itertools.chain([start], chunks)):
            self._has_log = True
            passed_over += log_text.add_text(text, self._tally)
            if log_text.lacks_the_kernels_journal(text):
                self._unread = f"{name}: journalctl was not allowed to show the kernel's messages; run it with sudo"
        for cause, count in passed_over.items():
            self.notes.append(f"{name}: passed over {counted(count, 'GPU error line')} {cause}")
            if cause == log_text.UNKNOWN_FORM:
                self._unread = f"{self.notes[-1]}; cut each line to the kernel's own time and message"

    def _without_documents(self, chunks: Iterator[str]) -> Iterator[str]:
        """The log text of a file, whose XML or snapshot is kept. One paste of a terminal can hold them all."""
        for chunk in chunks:
            if not _has_document(chunk):
                yield chunk
                continue
            text = _whole(itertools.chain([chunk], chunks))
            if _has_xml(text):
                self._snapshots.append(smi_xml.parse(text))
                before, _, rest = text.partition(smi_xml.ROOT_TAG)
                text = before + rest.partition("</nvidia_smi_log>")[2]
            while _has_snapshot(text):
                snapshot, text = _snapshot_in(text)
                self._snapshots.append(snapshot)
            if any(start in text for start in MESSAGE_STARTS):
                yield text


def _has_document(text: str) -> bool:
    return _has_xml(text) or _has_snapshot(text)


def _has_xml(text: str) -> bool:
    lines = (line[:1000] for line in text.split("\n") if smi_xml.ROOT_TAG in line)
    return smi_xml.ROOT_TAG in text and any(map(_XML_START.match, lines))


def _has_snapshot(text: str) -> bool:
    return _SNAPSHOT_MARK.search(text) is not None


def _too_large(limit: int) -> ValueError:
    return ValueError(f"it is larger than the limit of {limit >> 20} MiB. Accepted: {KINDS}")


def _whole(chunks: Iterator[str]) -> str:
    text = io.StringIO()
    for chunk in chunks:
        text.write(chunk)
        if text.tell() > MAX_DOCUMENT_BYTES:
            raise _too_large(MAX_DOCUMENT_BYTES)
    return text.getvalue()


def _snapshot_in(text: str) -> tuple[Snapshot, str]:
    """The first snapshot, and the text around it."""
    opening = re.search(r"^[ \t]*\{", text, re.MULTILINE)
    start = opening.end() - 1 if opening else 0
    try:
        saved, end = json.JSONDecoder().raw_decode(text, start)
        return Snapshot.from_json(saved.get("snapshot", saved)), text[:start] + text[end:]
    except json.JSONDecodeError as error:
        raise ValueError(f"the snapshot is damaged or cut short at line {error.lineno}") from None
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the snapshot is damaged: {describe(error)}") from None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start = io.BytesIO(start)
        self._rest = rest

    def read(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._rest.read(size)


def _text_chunks(file: IO[bytes]) -> Iterator[str]:
    """Clean text, in pieces that end with a line."""
    data = file.read(_CHUNK_BYTES)
    source: IO[bytes] | gzip.GzipFile = file
    if data.startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=_Rewound(data, file), mode="rb")
        data = source.read(_CHUNK_BYTES)
    if data[257:262] == b"ustar":
        raise ValueError(f"it is a tar archive; unpack it, and give its files. Accepted: {KINDS}")
    decoder = codecs.getincrementaldecoder(encoding_of(data))("ignore")
    unfinished, size = "", 0
    while data:
        size += len(data)
        if size > MAX_LOG_BYTES:
            raise _too_large(MAX_LOG_BYTES)
        text = unfinished + decoder.decode(data)
        data = source.read(_CHUNK_BYTES)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if not data or len(text) - end > _MAX_LINE:
            end = len(text)
        unfinished = text[end:]
        yield _cleaned(text[:end])


def _cleaned(text: str) -> str:
    if "\x1b" in text:
        text = _COLOUR_CODE.sub("", text)
    for found, replacement in _REPLACEMENTS.items():
        if found[0] in text:  # far quicker than a replace that finds nothing
            text = text.replace(found, replacement)
    return text
