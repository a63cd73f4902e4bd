"""Reports and inspections for people: in a terminal, as a page, and as DOT."""
