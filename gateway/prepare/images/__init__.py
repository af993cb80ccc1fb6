"""From the image parts of a request to checked files, and to their places in the prompt."""
