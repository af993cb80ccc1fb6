"""`endstop eval`, and its report."""
