"""GBNF, to and from our own notation."""
