"""The pipeline on Kubernetes: reaching a cluster, and the objects that a pipeline has there."""
