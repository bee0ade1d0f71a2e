"""Decisions about requests, pages and steps, with no clock or socket of their own."""
