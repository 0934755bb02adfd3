"""Files of a DVC project: artifact paths, scaffolding and publishing to MLflow."""
