"""What every part shares: settings, thresholds, criteria, grids, errors, the clock, and safe writes."""
