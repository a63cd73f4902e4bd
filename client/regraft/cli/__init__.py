"""The `regraft` command."""

from regraft.cli.app import main

__all__ = ["main"]
