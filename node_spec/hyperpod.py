"""This node's entry in HyperPod's resource_config.json, which lists the whole cluster."""

from __future__ import annotations

import os
from typing import Any

from node_spec.reading import read_object, text_at


def config_path(root: str) -> str:
    return os.environ.get("SAGEMAKER_RESOURCE_CONFIG_PATH") or root + "/opt/ml/config/resource_config.json"


def identity(root: str, names: list[str], instance_id: str) -> dict[str, str]:
    """What the file says of the cluster and, if it lists this node, of the node."""
    try:
        config = read_object(config_path(root))
    except (OSError, ValueError):
        return {}
    arn = text_at(config, "ClusterConfig", "ClusterArn").split(":")
    found = {"cluster": text_at(config, "ClusterConfig", "ClusterName")}
    if len(arn) > 4:
        found.update(region=arn[3], accountId=arn[4])
    members = [
        {
            "group": text_at(group, "Name"),
            "instanceType": text_at(group, "InstanceType").removeprefix("ml."),
            "instanceId": text_at(instance, "InstanceId"),
            "privateIp": text_at(instance, "CustomerIpAddress"),
        }
        for group in _list_at(config, "InstanceGroups")
        for instance in _list_at(group, "Instances")
    ]
    return {**found, **_this_node(members, names, instance_id)}


def _this_node(members: list[dict[str, str]], names: list[str], instance_id: str) -> dict[str, str]:
    # An address is reused and the file can be stale, so the instance's own id outranks it.
    for member in members:
        if instance_id and member["instanceId"] == instance_id:
            return member
    named = (member for member in members if "ip-" + member["privateIp"].replace(".", "-") in names)
    local = (member for member in members if _is_local(member["privateIp"]))
    match = next(named, None) or next(local, {})
    return {**match, "instanceId": instance_id} if instance_id else match


def _is_local(address: str) -> bool:
    """Only an address of this machine can be bound. Nothing is sent."""
    import socket

    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            socket.inet_aton(address)
            probe.bind((address, 0))
    except (OSError, ValueError):
        return False
    return True


def _list_at(content: Any, key: str) -> list[Any]:
    value = content.get(key) if isinstance(content, dict) else None
    return value if isinstance(value, list) else []
