"""Requests with images: how quickly they are read, and the hardest that a client can send."""
