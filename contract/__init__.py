"""What the other packages share. It imports the standard library only."""
