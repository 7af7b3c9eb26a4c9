"""Pure functions of arrays: criteria, pooled weights, evidence, the expansion and diagnostics."""
