"""A server without Ray: the port, the log, start-up, shutdown and the engine's process."""
