"""The machine, faked once at its edge, and the real servers that the tests start."""
