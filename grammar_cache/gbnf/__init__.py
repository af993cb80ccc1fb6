"""Reads GBNF and Lark into our own notation, and writes that notation as GBNF."""
