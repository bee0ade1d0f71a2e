"""Tables as input. Each row becomes the entry that a file of JSON lines would have for it."""
