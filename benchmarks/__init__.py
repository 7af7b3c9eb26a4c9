"""Benchmarks on simulated data: ``python -m benchmarks``."""
