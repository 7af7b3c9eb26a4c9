"""Which prior predicts best? ``select_prior`` scores a grid, and ``optimize_prior`` searches ranges."""
