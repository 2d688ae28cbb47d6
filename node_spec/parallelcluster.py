"""ParallelCluster's node spec."""

from __future__ import annotations

import os
from typing import Any

from node_spec.reading import read_object, text_at

SPEC_PATH = "/etc/parallelcluster/slurm_plugin/slurm_node_spec.json"
NODENAME_PATH = "/etc/parallelcluster/slurm_plugin/slurm_nodename"
SCHEMA_PATH = os.path.join(os.path.dirname(__file__), "node_spec.schema.json")
UNREADABLE = "error"  # ParallelCluster's word for every value of a spec that it could not read

_COMPUTE_KEYS = (
    "queue-name",
    "compute-resource",
    "name",
    "node-type",
    "instance-id",
    "instance-type",
    "availability-zone",
    "address",
    "hostname",
)


def spec_filled_with(value: str) -> dict[str, Any]:
    """A spec with every key, in ParallelCluster's order."""
    return {
        "region": value,
        "cluster_name": value,
        "scheduler": "slurm",
        "node_role": "ComputeFleet",
        "instance_id": value,
        "compute": dict.fromkeys(_COMPUTE_KEYS, value),
    }


def get_node_spec_from_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The node spec; if the file cannot be read, log why and return ParallelCluster's fallback."""
    try:
        return read_object(path)
    except (OSError, ValueError, TypeError) as error:
        import logging

        logging.getLogger(__name__).error("Cannot read the node spec %s: %s", path, error)
        return spec_filled_with(UNREADABLE)


def account_id(root: str = "") -> str:
    """The AWS account, from the stack's ARN in Chef's attributes; empty if it is not there."""
    try:
        arn = text_at(read_object(root + "/etc/chef/dna.json"), "cluster", "stack_arn").split(":")
    except (OSError, ValueError):
        return ""
    return arn[4] if len(arn) > 4 else ""
