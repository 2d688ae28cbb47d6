"""Real servers on loopback, for as long as a test needs them."""

import contextlib
import socket
import subprocess
import sys
import uuid

import pytest

from tests.support import needs
from tests.support.machine import wait_for


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, seconds=90, **options):
    """Run a server until the block ends. Yields its URL."""
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)

    def listening():
        assert server.poll() is None, f"{command} exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listening, seconds, f"{command[0]} to listen")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def moto():
    """The URL of moto's server, which stands in for AWS."""
    needs.module("moto")
    port = free_port()
    # One request at a time: DynamoDB's conditional put is atomic, and moto's is not across threads.
    code = (
        "from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app;"
        "from werkzeug.serving import make_server;"
        f"make_server('127.0.0.1', {port}, DomainDispatcherApplication(create_backend_app)).serve_forever()"
    )
    with serving([sys.executable, "-c", code], port) as url:
        import boto3

        # moto loads a service at its first request, which on a busy machine takes longer than the product waits.
        boto3.client("sts", endpoint_url=url).get_caller_identity()
        boto3.client("dynamodb", endpoint_url=url).list_tables()
        boto3.client("logs", endpoint_url=url).describe_log_groups()
        yield url


@pytest.fixture
def dynamodb_table(moto, monkeypatch):
    """The name of an empty ledger table."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    name = f"ledger-{uuid.uuid4().hex}"
    boto3.client("dynamodb").create_table(
        TableName=name,
        BillingMode="PAY_PER_REQUEST",
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in ("kind", "key")],
        KeySchema=[
            {"AttributeName": "kind", "KeyType": "HASH"},
            {"AttributeName": "key", "KeyType": "RANGE"},
        ],
    )
    return name
