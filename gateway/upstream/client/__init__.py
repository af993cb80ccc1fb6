"""Talks to one upstream: the HTTP client, each server's dialect, and the parsing of replies."""
