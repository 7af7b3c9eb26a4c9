"""Does my conclusion depend on the prior? ``check_priors`` varies each prior, and says what that changes."""
