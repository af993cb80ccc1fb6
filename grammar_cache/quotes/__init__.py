"""`x-quote`: holds values to a source text, as a layer over a shared grammar."""
