"""From the body of a request to token sequences, and from tokens back to a reply."""
