"""From a JSON Schema to the language of its documents."""
