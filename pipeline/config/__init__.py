"""Schemas of the YAML files that users edit: params.yaml, recipes and descriptors."""
