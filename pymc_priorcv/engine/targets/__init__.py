"""What is left out and what is tested: folds, forecasts and a holdout."""
