"""Tool calls: the syntax of each family of models, its grammar, and its parser."""
