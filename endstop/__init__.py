"""The program: its command line, settings and wiring."""
