"""Random histories of a pipeline, played with faults and compared with a simple model."""
