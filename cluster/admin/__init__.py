"""What the admin API may change in a running deployment, and the checks that come first."""
