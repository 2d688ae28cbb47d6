from slurm_hooks.cli import main

main(prog_name="slurm-hooks")
