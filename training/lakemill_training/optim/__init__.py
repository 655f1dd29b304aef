"""The optimizer: its state as the ZeRO stages shard it, the update rules, and the learning-rate schedule."""
