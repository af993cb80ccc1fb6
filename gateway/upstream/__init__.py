"""The sidecar: the same gateway, with another server in place of the engine."""
