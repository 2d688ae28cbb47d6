import json
from importlib.resources import files

import jsonschema


def validate_events(events):
    """Check each event against the schema shipped for its type."""
    assert events
    for event in events:
        schema = files("slurm_hooks.events") / "schemas" / f"{event['event-type']}.json"
        jsonschema.validate(event, json.loads(schema.read_text()))
