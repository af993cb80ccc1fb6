"""Regular expressions: one parser, whose tree gives both the grammar and the final check."""
