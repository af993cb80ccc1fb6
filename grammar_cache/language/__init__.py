"""Our own notation for a set of texts. Every backend is given a translation of it."""
