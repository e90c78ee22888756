"""Metrics, intervals, calibration and thresholds, on plain counts and arrays."""
