"""How well does my model predict? ``cross_validate`` gives held-out scores, predictions and influence."""
