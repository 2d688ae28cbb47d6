"""Active tests: they load the GPUs and the network, and give plain measurements for the checks to judge.

`devices`, `products`, `memory`, `copies` and `collective` import torch, so only `suite` imports
them, inside its functions.
"""
