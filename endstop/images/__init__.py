"""What the gateway and the worker must agree on about an image: its pixels and its tokens."""
