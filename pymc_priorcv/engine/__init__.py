"""Do the work that the planner asks for, on the points and the conditional that a method chooses."""
