"""What is inside a model: a summary, and the connections of its nodes."""
