"""Skip a test whose program is missing, with the reason. In CI that is a failure instead."""

import importlib.util
import os
import shutil

import pytest

SEARCH_PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"


def unavailable(reason):
    if os.environ.get("SLURM_HOOKS_TESTS_NO_SKIP"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name, package=None):
    return shutil.which(name, path=SEARCH_PATH) or unavailable(f"needs {name} (Debian's {package or name})")


def module(name):
    if importlib.util.find_spec(name) is None:
        unavailable(f"needs the Python module {name}; see docs/architecture.md")


def root(why):
    if os.geteuid():
        unavailable(f"needs root, {why}")
