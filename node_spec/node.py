"""One description of a node for every platform, in the shape of ParallelCluster's spec."""

from __future__ import annotations

import os
from typing import Any, Callable

from node_spec import ec2, hyperpod, parallelcluster
from node_spec.reading import read_word, text_at

PARALLELCLUSTER, HYPERPOD, SLURM = "parallelcluster", "hyperpod", "slurm"


class Node:
    """A value that the platform does not give is the empty string."""

    def __init__(self, platform: str, spec: dict[str, Any], name: str, account_id: str = "") -> None:
        self.platform = platform
        self.spec = spec
        self.name = name  # Slurm's name for the node, which need not be its host name
        self.account_id = account_id
        self.instance_id = _known(spec, "instance_id") or _known(spec, "compute", "instance-id") or name
        self.instance_type = _known(spec, "compute", "instance-type")
        self.queue = _known(spec, "compute", "queue-name")
        self.zone = _known(spec, "compute", "availability-zone")
        self.address = _known(spec, "compute", "address")
        self.region = _known(spec, "region")
        self.cluster = _known(spec, "cluster_name")


def _known(spec: dict[str, Any], *keys: str) -> str:
    value = text_at(spec, *keys)
    return "" if value == parallelcluster.UNREADABLE else value


def detect_platform(root: str) -> str:
    if os.path.lexists(root + parallelcluster.SPEC_PATH):
        return PARALLELCLUSTER
    if os.path.exists(hyperpod.config_path(root)):
        return HYPERPOD
    return PARALLELCLUSTER if os.path.isdir(root + "/etc/parallelcluster") else SLURM


def identify(root: str, platform: str, ask_ec2: Callable[[], dict[str, str]]) -> Node:
    """Describe this node. `ask_ec2` gives the identity document; the caller bounds and caches it."""
    slurm_name = os.environ.get("SLURMD_NODENAME", "")
    hostname = os.uname().nodename
    short_hostname = hostname.partition(".")[0]
    spec_path = root + parallelcluster.SPEC_PATH
    if platform == PARALLELCLUSTER or os.path.lexists(spec_path):
        if slurm_name or os.path.lexists(spec_path):
            spec = parallelcluster.get_node_spec_from_file(spec_path)
        else:  # head and login nodes have none, and that is no error
            spec = parallelcluster.spec_filled_with(parallelcluster.UNREADABLE)
        name = slurm_name or _known(spec, "compute", "name") or read_word(root + parallelcluster.NODENAME_PATH)
        return Node(platform, spec, name or short_hostname)

    name = slurm_name or short_hostname
    facts = ec2.identity_from_dmi(root)
    if platform == HYPERPOD:
        facts.update(hyperpod.identity(root, [name, short_hostname], facts.get("instanceId", "")))
    elif ec2.is_ec2(root):
        facts.update(ask_ec2())
    instance_id = facts.get("instanceId") or name
    spec = parallelcluster.spec_filled_with("")
    spec.update(
        region=facts.get("region", ""),
        cluster_name=facts.get("cluster") or os.environ.get("SLURM_CLUSTER_NAME", ""),
        instance_id=instance_id,
    )
    spec["compute"].update(
        {
            "queue-name": os.environ.get("SLURM_JOB_PARTITION", ""),
            "compute-resource": facts.get("group", ""),
            "name": name,
            "instance-id": instance_id,
            "instance-type": facts.get("instanceType") or ec2.dmi(root, "product_name"),
            "availability-zone": facts.get("availabilityZone", ""),
            "address": facts.get("privateIp", ""),
            "hostname": hostname,
        }
    )
    return Node(platform, spec, name, facts.get("accountId", ""))
