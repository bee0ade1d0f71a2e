"""Harmony and Gemma 4, whose special tokens divide a reply into reasoning, content and calls."""
