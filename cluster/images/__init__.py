"""Images in chat requests: from a URL to tiles, their places in the prompt, and the worker."""
