"""One file for each library that computes token masks."""
