"""Serves HTTP from one process: the port, the log, start-up and shutdown."""
