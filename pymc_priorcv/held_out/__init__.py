"""Validate one prior: each unit's score, its held-out predictions, and its influence."""
