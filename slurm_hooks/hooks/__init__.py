"""The prolog, the epilog and the periodic health check."""
