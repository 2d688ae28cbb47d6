from slurm_hooks.text import table, utc

__all__ = ["table", "utc"]
