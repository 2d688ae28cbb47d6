"""Run the product as an ordinary user, though Python or the checkout lies under a private home."""

import shlex
import sys
from pathlib import Path

from tests.support import needs
from tests.support.machine import REPOSITORY

NOBODY = 65534


def open_the_way():
    """Shell commands, for a private mount namespace, that swap a closed folder for an open one with only our paths."""
    closed = {}
    for path in sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), REPOSITORY.resolve()}):
        for folder in reversed(path.parents):
            if not folder.stat().st_mode & 1:
                closed.setdefault(folder, []).append(path)
                break
    commands = ["umask 022"]
    for folder, paths in closed.items():
        commands.append("mount -t tmpfs -o mode=755 none /mnt")
        for path in paths:
            inside = shlex.quote(f"/mnt/{path.relative_to(folder)}")
            commands.append(f"mkdir -p {inside} && mount --rbind {shlex.quote(str(path))} {inside}")
        commands.append(f"mount --no-mtab --move /mnt {shlex.quote(str(folder))}")
    return " && ".join(commands)


def as_nobody():
    """What to put before a command."""
    needs.root("to become another user")
    become = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"
    return [
        needs.program("unshare", "util-linux"),
        "--mount",
        "sh",
        "-c",
        f'cd / && {open_the_way()} && exec {become} "$@"',
        "sh",
    ]
