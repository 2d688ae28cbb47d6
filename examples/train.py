"""A stand-in for a training script, to show the job API. Run it with `srun python examples/train.py`."""

import random

from slurm_hooks.job import Monitor, log_event

monitor = Monitor()

with monitor.phase("load"):
    points = [(x, 3 * x + random.gauss(0, 0.1)) for x in (random.random() for _ in range(10_000))]

weight = 0.0
with monitor.phase("train") as train:
    for epoch in range(3):
        with monitor.phase("epoch"):
            weight -= sum((weight * x - y) * x for x, y in points) / len(points)
            loss = sum((weight * x - y) ** 2 for x, y in points) / len(points)
        train.declare(sent_bytes=8)  # what an all-reduce of the one gradient would send
        log_event("epoch", epoch=epoch, loss=loss, tags={"example"})

monitor.print_summary()
