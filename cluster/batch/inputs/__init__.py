"""Reading the requests of a batch from its input files."""
