"""The work at each token of a reply: masks, early closing and hints for speculative decoding."""
