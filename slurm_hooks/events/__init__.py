"""Cluster events. Usable in place of ParallelCluster's `event_utils`."""

from node_spec import get_node_spec_from_file
from slurm_hooks.events.health import publish_health_check_exception, publish_health_check_result
from slurm_hooks.events.publisher import EventPublisher

__all__ = [
    "EventPublisher",
    "get_node_spec_from_file",
    "publish_health_check_exception",
    "publish_health_check_result",
]
