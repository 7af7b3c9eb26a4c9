"""Integrate out the parameters that are Gaussian given the rest, exactly or by expectation propagation."""
