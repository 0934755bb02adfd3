"""Schemas of the files that the pipeline stores. Their field names are stored keys."""
