"""Train a network from arrays and a recipe. Imports neither MLflow nor DVC."""
