"""The page at /, which shows the cluster as it runs."""
