"""Attention over the paged KV cache, in one form for each kind of device."""
