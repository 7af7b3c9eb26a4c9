"""The check of priors: which scales to try, and how much to spend on each finding."""
