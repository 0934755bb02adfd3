"""Tests that files stored by a released version, and its public names, still work."""
