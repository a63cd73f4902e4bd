"""regraft inside other platforms. Each module needs the extra of the same name."""
