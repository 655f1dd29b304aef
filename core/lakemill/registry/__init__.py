"""Everything that talks to MLflow, the records of registered models, and the decision to retrain."""
