"""What a run would hold and send on each rank, found without the hardware and without data."""
