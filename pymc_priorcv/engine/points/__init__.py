"""Weighted points that stand for a posterior: lattices, and pooled draws. They know nothing of criteria."""
