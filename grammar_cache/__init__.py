"""From a constraint to a plan, a compiled grammar and a guide for each reply."""
