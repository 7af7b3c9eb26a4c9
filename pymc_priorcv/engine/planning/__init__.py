"""What to do next: pure functions of the question, the scores so far and the budget."""
