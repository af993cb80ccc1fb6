"""The upstreams: what is known of each, its health, and which takes the next request."""
