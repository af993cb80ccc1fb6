"""The types that the other packages share. This package imports only the standard library."""
