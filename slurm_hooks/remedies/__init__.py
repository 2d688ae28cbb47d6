"""What is done about a failure: the decision, the brake, and the calls to Slurm."""
