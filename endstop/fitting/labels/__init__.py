"""A fit's labelled rows: which are held out, and the reply that each label stands for."""
