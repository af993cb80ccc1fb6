"""`endstop fit`, and its report."""
