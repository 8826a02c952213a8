"""`sweep`: a grid of simulations, with repeats."""
