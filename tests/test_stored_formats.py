"""What release 0.1.0 stored must open whole in every later one. Add files for a new format; never change these."""

import json
import shutil

from tests.support.machine import FIXTURES, codes
from tests.support.schemas import validate_events


def test_state_ledger_snapshot_and_events_of_format_1(node):
    shutil.copytree(FIXTURES / "format-1", node.root, dirs_exist_ok=True)
    node.write("dev/kmsg", "")

    assert codes(node.check(), "fail") == ["xid.79"]
    ledger = json.loads(node.cli("ledger", "list", "--json").stdout)
    assert [len(ledger[kind]) for kind in ("incidents", "actions")] == [1, 1]
    saved = node.cli("ledger", "show", ledger["incidents"][0]["id"], "--json").stdout
    assert codes(json.loads(node.cli("diagnose", "--json", input=saved).stdout)) == ["xid.79"]
    assert "Hardware was to blame." in node.cli("why", 4242).stdout
    validate_events(node.events())
    assert len(node.cli("events", "--json").stdout.splitlines()) == len(node.events()) == 5

    node.reboot()
    node.configure("brake.window_seconds = 1e12")
    assert len(json.loads(node.cli("brake", "--json").stdout)["slots"]) == 1
