"""Prometheus metrics, each request's token usage, and OpenTelemetry traces."""
