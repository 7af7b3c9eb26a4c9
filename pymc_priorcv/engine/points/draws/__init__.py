"""The draws of several fits as points, and the checks that importance weights need."""
