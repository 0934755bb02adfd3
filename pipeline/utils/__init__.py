"""Errors, logging, atomic writes and worker processes. No domain logic."""
