"""What each criterion needs at one value of the outer parameters."""
