"""The `slurm-hooks` command. Each subcommand parses, calls and prints."""

from __future__ import annotations

import click

from slurm_hooks import __version__
from slurm_hooks.cli import active, admin, demo, fleet, job, ledger, node, reference
from slurm_hooks.cli.common import CommandGroup


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="slurm-hooks")
def main() -> None:
    """GPU health checks for Slurm's prolog, epilog and HealthCheckProgram.

    Start with `slurm-hooks demo`, which needs no GPU, or `sudo slurm-hooks check` on a GPU node.
    """


for module in (active, admin, demo, fleet, job, ledger, node, reference):
    for command in module.COMMANDS:
        main.add_command(command)
