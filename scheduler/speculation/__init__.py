"""Speculative decoding: which sequences get a draft, how long it is, and where it comes from.

A draft token is accepted only if it is the token that the step draws at its position, so no text
changes. Drafts stay within the page of their sequence's last token, and so never need a page.
"""
