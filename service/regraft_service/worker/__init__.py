"""One job in one confined process."""
