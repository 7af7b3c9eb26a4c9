"""Compute posteriors and their scores, for any goal. Start at ``sweep``, and then ``planning/routes``."""
