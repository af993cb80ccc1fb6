"""The typed events of a reply, and the writers that turn them into an API's JSON."""
