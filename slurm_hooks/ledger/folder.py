"""A ledger in a folder, a file for each record. It uses link() and no locks, so it is safe on NFS."""

from __future__ import annotations

import errno
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Callable

from slurm_hooks.system import files
from slurm_hooks.system.durations import DAY

_CLOCKS_DIFFER_SECONDS = DAY  # records are stamped by the node's clock, and files by the server's
_READ, _READ_WRITE, _NO_ID = 4, 6, 0xFFFFFFFF  # in a POSIX ACL


def _refuse_if_others_can_write(folder: str) -> None:
    """Raise PermissionError if other users can write here: they could condemn a GPU, or set or release the brake."""
    try:
        info = os.stat(folder)
    except FileNotFoundError:
        return
    group_writes = info.st_mode & stat.S_IWGRP and info.st_gid not in (
        0,
        os.getegid() if os.geteuid() == info.st_uid else 0,
    )
    if info.st_uid not in (0, os.geteuid()) or info.st_mode & stat.S_IWOTH or group_writes:
        raise PermissionError(errno.EPERM, "refused: only root may own and write the ledger", folder)


class Folder:
    def __init__(self, path: str, shared: bool) -> None:
        self.location = path
        self.shared = shared
        if os.path.lexists(path):
            for folder in (path, f"{path}/brake", f"{path}/condemned", f"{path}/requests"):
                _refuse_if_others_can_write(folder)
        elif shared:
            os.stat(os.path.dirname(path))  # a missing mount is an error, not an empty ledger

    def _path(self, kind: str, key: str) -> str:
        return f"{self.location}/{kind}/{key}.json"

    def _writable_path(self, kind: str, key: str) -> str:
        files.make_folder(self.location)
        files.make_folder(f"{self.location}/{kind}")
        return self._path(kind, key)

    @contextmanager
    def _temporary(self, path: str, body: bytes, only_for: int | None) -> Iterator[str]:
        temporary = files.write_temporary(path, body + b"\n", 0o644 if only_for is None else 0o600, durable=True)
        try:
            if only_for is not None:
                let_read(temporary, only_for)
            yield temporary
        finally:
            files.remove(temporary)

    def create(self, kind: str, key: str, body: bytes, only_for: int | None = None) -> bool:
        path = self._writable_path(kind, key)
        with self._temporary(path, body, only_for) as temporary:
            try:
                os.link(temporary, path)
            except FileExistsError:
                return os.stat(temporary).st_nlink == 2  # NFS may retry a link that worked, and then report EEXIST
        return True

    def put(self, kind: str, key: str, body: bytes, only_for: int | None = None) -> None:
        path = self._writable_path(kind, key)
        with self._temporary(path, body, only_for) as temporary:
            os.replace(temporary, path)

    def get(self, kind: str, key: str) -> bytes | None:
        try:
            return files.read_own(self._path(kind, key))
        except FileNotFoundError:
            return None

    def keys(self, kind: str) -> list[str]:
        return [name[:-5] for name in files.names_in(f"{self.location}/{kind}") if name.endswith(".json")]

    def items(self, kind: str, prefix: str, since: float, wants: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
        try:
            with os.scandir(f"{self.location}/{kind}") as entries:
                keys = sorted(e.name[:-5] for e in entries if e.name.startswith(prefix) and e.name.endswith(".json"))
        except (FileNotFoundError, NotADirectoryError):
            return
        yield from self.bodies(kind, filter(wants, keys), since)

    def bodies(self, kind: str, keys: Iterable[str], since: float = 0) -> Iterator[tuple[str, bytes]]:
        """As `items`, for keys that have been listed already."""
        for key in keys:
            path = self._path(kind, key)
            try:
                if since and os.lstat(path).st_mtime < since - _CLOCKS_DIFFER_SECONDS:
                    continue
                body = files.read_own(path)
            except FileNotFoundError:  # pruned meanwhile
                continue
            except PermissionError:  # a link, a folder or a user's file counts as a damaged record
                body = b""
            yield key, body

    def last_number(self, kind: str) -> int:
        return max((int(key) for key in self.keys(kind) if key.isdecimal()), default=0)

    def now(self) -> float:
        files.make_folder(self.location)
        temporary = files.write_temporary(f"{self.location}/clock", b"")
        try:
            return os.stat(temporary).st_mtime
        finally:
            files.remove(temporary)

    def delete(self, kind: str, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(kind, key))


def let_read(path: str, uid: int) -> None:
    """Let one user read a file that only root could.

    Where there are no POSIX ACLs, as on NFS 4 and EFS, the only way is to give the file to that user, who can then
    rewrite it. So such a file holds nothing but the user's own claims.
    """
    # The tags of linux/posix_acl.h: the owner, a named user, the group, the mask, and others.
    entries = ((1, _READ_WRITE, _NO_ID), (2, _READ, uid), (4, 0, _NO_ID), (16, _READ, _NO_ID), (32, 0, _NO_ID))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        os.chmod(path, 0o400)
        with suppress(OSError):  # root may be squashed; a record that only root can read must not block the outbox
            os.chown(path, uid, -1)


def read_private(path: str, max_bytes: int) -> bytes:
    """Read the start of a `let_read` file, whoever owns it. Root owns the folder, so the user cannot swap the file."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(max_bytes)
