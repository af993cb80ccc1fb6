"""`endstop check`, and its report."""
