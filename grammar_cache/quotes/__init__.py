"""`x-quote`: constrains a value to be copied from the request's source text.

A schema is compiled once, with each quote as a plain value. That is the base grammar. Binding it to
a source adds a second automaton, which narrows the base grammar's masks.

- A run is a substring of a source's index that a quote may be (see `source/index.py`).
- A cursor is an offset in the index, just after one copy of what the quote has so far.
- The follower is the character that comes after a quote in the reply, such as `"`.
- A value is used up when a field in a list has quoted it as often as it occurs in the source.
"""
