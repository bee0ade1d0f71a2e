"""The messages that the ingress, the scheduler and the workers exchange."""
