"""Model families, as plain PyTorch functions of their weights."""
