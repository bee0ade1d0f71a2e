"""Batch jobs: a file of requests in, one row for each out, resumable at any point."""
