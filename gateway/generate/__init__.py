"""From a request body to a reply: the pipeline, the final check, and the parsing of output."""
