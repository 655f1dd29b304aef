"""What each rank runs: the job that it is given, one training step, and the loop around it."""
