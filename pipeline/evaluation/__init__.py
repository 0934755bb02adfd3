"""Metrics, calibration, plots and the HTML report of a trained network."""
