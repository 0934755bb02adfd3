"""Torch networks: construction from a recipe, inference and storage."""
