"""Compiles a deployment for a TPU type without a TPU, and reports whether it fits."""
