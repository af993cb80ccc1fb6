"""From the cases of a JSON Schema to the language of its documents."""
