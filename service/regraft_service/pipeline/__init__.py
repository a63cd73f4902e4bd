"""The pipeline syntax, the registry of transforms, and the runner."""
