"""The regraft client."""
