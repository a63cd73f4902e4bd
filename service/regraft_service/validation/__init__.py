"""Evidence of whether two models compute the same thing."""
