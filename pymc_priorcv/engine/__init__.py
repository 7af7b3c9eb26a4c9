"""Compute posteriors and their scores, for any question. Start at ``sweep``, and then ``routes``."""
