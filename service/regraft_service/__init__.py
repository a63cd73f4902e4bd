"""The regraft service: the server, its workers and the engine that they run."""
