"""`endstop batch`: a file of rows in, a line of JSON for each out."""
