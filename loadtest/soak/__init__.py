"""A long run of mixed requests, which checks their replies and looks for leaks."""
