"""Samplers, the store of fits, executors and checkpoints."""
