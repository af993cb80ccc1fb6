"""`endstop batch`, which reads a file of rows and writes a line of JSON for each."""
