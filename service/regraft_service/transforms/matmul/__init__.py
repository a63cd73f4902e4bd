"""Computing a matrix product another way."""
