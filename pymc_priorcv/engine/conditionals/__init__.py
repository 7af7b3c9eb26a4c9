"""Ways to integrate some parameters out given the rest, and to compute each test's log-density with them out."""
