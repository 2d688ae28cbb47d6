"""Readers of the machine and of saved captures. They return plain data and judge nothing."""
