"""The optimizer: its state as the ZeRO stages shard it, the update rule, and the learning-rate schedule."""
