"""How right fitted tasks are on public data that people labelled, and how quick."""
