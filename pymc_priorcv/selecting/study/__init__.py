"""``simulation_study``: how such a choice varies between data sets."""
