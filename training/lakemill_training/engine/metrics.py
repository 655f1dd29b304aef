"""The metrics that only some steps have. A skipped step also lacks those of its figures that are not finite."""

SKIPPED = "skipped"  # 1
SPIKE = "loss_spike"  # how far the loss is above its recent level
