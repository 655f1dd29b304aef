"""The `train` stage. Its process plans, launches and exports; only the ranks import torch."""
