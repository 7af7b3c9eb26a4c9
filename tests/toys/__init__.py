"""The least code that adds a criterion, a kind of fold, or a conditional. ``test_extending`` registers them."""
