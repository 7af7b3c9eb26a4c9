"""The ways to score: integration, reweighting and the expansion. The first two do what the planner asks."""
