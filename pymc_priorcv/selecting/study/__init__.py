"""``simulation_study``: how the choice of a prior varies between simulated data sets."""
