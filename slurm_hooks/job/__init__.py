"""Telemetry from inside a job, for an ordinary user. Nothing here raises into the job or stalls it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slurm_hooks.job.compilation import log_compilation_event, subscribe_to_torch_compile
    from slurm_hooks.job.fedgraph import Monitor
    from slurm_hooks.job.recipe import Telemetry, get_account_id
    from slurm_hooks.job.samples import log_event
    from slurm_hooks.job.sinks import add_sink, remove_sink

# Loaded on first use: the hooks import this package too, before every job.
_MODULES = {
    "Monitor": "fedgraph",
    "Telemetry": "recipe",
    "add_sink": "sinks",
    "get_account_id": "recipe",
    "log_compilation_event": "compilation",
    "log_event": "samples",
    "remove_sink": "sinks",
    "subscribe_to_torch_compile": "compilation",
}
__all__ = [
    "Monitor",
    "Telemetry",
    "add_sink",
    "get_account_id",
    "log_compilation_event",
    "log_event",
    "remove_sink",
    "subscribe_to_torch_compile",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)
    return value
