"""The fleet's memory, off the node: incidents, actions, condemned GPUs and the brake."""
