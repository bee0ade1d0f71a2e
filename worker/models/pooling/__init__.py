"""What takes the place of the output head in a model that embeds or scores."""
