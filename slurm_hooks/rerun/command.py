"""Run a command as if nothing stood between it and the script: same files, same signals, same exit."""

from __future__ import annotations

import math
import os
import re
import resource
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from slurm_hooks.system.durations import DAY

_ASKED_TO_END = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON = {
    *_ASKED_TO_END, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGCONT,
    signal.SIGWINCH, signal.SIGPWR, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}  # fmt: skip
_ROUTINE = {signal.SIGCONT, signal.SIGWINCH, signal.SIGURG}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SECONDS_TO_END = 30
_SECONDS_TO_OBEY = 120  # a command that outlives a request to end by more than this has carried on
_SECONDS_TO_REACH_ALL = 0.1  # for a signal that is sent to many processes


def hold_signals() -> None:
    """From now on, signals wait until a `Command` passes them on, and none ends this process."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no exit can be waited for
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


def given_environment() -> Mapping[str, str]:
    """The environment that we were started with. In the C locale, Python adds LC_CTYPE to its own."""
    with suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
    return os.environ


def _is_heeded(number: int) -> bool:
    return signal.getsignal(number) != signal.SIG_IGN  # as SIGHUP is under nohup


def is_asked_to_end() -> bool:
    """Whether a signal is waiting that would have ended this process."""
    return any(map(_is_heeded, _ASKED_TO_END & signal.sigpending()))


class _Bystander:
    """An idle process beside the command, which blocks signals as we do. One that it gets, the command got too."""

    def __init__(self) -> None:
        outlet, self._inlet = os.pipe()  # it ends when this is closed
        actions = [(os.POSIX_SPAWN_DUP2, outlet, 0), (os.POSIX_SPAWN_DUP2, outlet, 1), (os.POSIX_SPAWN_DUP2, outlet, 2)]
        self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions)
        os.close(outlet)

    def has_got(self, number: int) -> bool:
        time.sleep(_SECONDS_TO_REACH_ALL)
        pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{self._pid}/status").read_text())
        return bool(pending and int(pending[1], 16) >> (number - 1) & 1)

    def end(self) -> None:
        os.close(self._inlet)
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class Command:
    """A running command. `redirected` has the descriptors that it gets in place of our own."""

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str], redirected: Mapping[int, int]) -> None:
        self.status: int | None = None  # its exit code, or minus the signal that killed it
        self.signalled_at = -math.inf  # as when a script passes on the warning of its time limit
        self._asked_to_end_at = -math.inf
        self._bystander: _Bystander | None = None
        self._renew_the_bystander()
        actions = [(os.POSIX_SPAWN_DUP2, given, own) for own, given in redirected.items()]
        spawn = partial(os.posix_spawnp, file_actions=actions, setsigmask=(), setsigdef=_IGNORED_BY_PYTHON)
        try:
            self._pid = spawn(argv[0], [*argv], environment)
        except OSError:  # a shell runs a script that has no #! line, and has the usual message and code for the rest
            self._pid = spawn("/bin/sh", ["sh", "-c", 'exec "$@"', "slurm-hooks", *argv], environment)

    @property
    def was_asked_to_end(self) -> bool:
        return time.time() - self._asked_to_end_at < _SECONDS_TO_OBEY or is_asked_to_end()

    def has_ended_within(self, seconds: float) -> bool:
        """Wait for it, and pass on the signals that come meanwhile."""
        until = time.monotonic() + seconds
        while self.status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
                break
            if (left := until - time.monotonic()) <= 0:
                return False
            # Not sigtimedwait: if the job is suspended past its timeout, CPython returns uninitialised memory.
            signal.setitimer(signal.ITIMER_REAL, max(left, 0.001))
            caught = signal.sigwaitinfo(_AWAITED)
            signal.setitimer(signal.ITIMER_REAL, 0)
            is_the_timer = caught.si_signo == signal.SIGALRM and caught.si_code > 0
            if caught.si_signo != signal.SIGCHLD and not is_the_timer:
                self._pass_on(caught.si_signo)
        return True

    def _pass_on(self, number: int) -> None:
        """Unless it went to the whole job or process group, as Slurm's and a terminal's mostly do."""
        if number not in _ROUTINE and _is_heeded(number):
            self.signalled_at = time.time()
            if number in _ASKED_TO_END:
                self._asked_to_end_at = self.signalled_at
        with suppress(OSError):
            if self._bystander and self._bystander.has_got(number):
                if number in signal.sigpending():  # `timeout` signals first us, and then the group
                    signal.sigwait({number})
                self._renew_the_bystander()
                return
        with suppress(PermissionError):  # it is setuid
            os.kill(self._pid, number)

    def _renew_the_bystander(self) -> None:
        with suppress(OSError):
            old, self._bystander = self._bystander, None
            if old:
                old.end()
            self._bystander = _Bystander()

    def wait(self) -> int:
        while self.status is None:
            self.has_ended_within(DAY)
        return self.status

    def end(self) -> None:
        """End it if it still runs, with all that it has started: it may be a script around srun."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.status is None:
                for pid in _with_descendants(self._pid):
                    with suppress(OSError):
                        os.kill(pid, number)
                self.has_ended_within(_SECONDS_TO_END)


def _with_descendants(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for listing in Path(f"/proc/{parent}/task").glob("*/children"):
                found += map(int, listing.read_text().split())
    return found


def wait_to_be_ended(seconds: float) -> None:
    """Wait for Slurm's SIGTERM after a requeue, so that the rest of the script does not run."""
    signal.sigtimedwait({signal.SIGTERM}, seconds)


def exit_as(status: int) -> NoReturn:
    """Exit with a command's code, or die of its signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would write over the command's
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    raise SystemExit(status if status >= 0 else 128 - status)
