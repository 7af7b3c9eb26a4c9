"""Lattices over a few outer parameters as points."""
