"""The user's model, turned into compiled densities, derivatives and samplers."""
