"""The MLflow client code: the tracking store, runs, the model registry and the UI."""
