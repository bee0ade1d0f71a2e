"""What lies between a model's layers and any device's kernels: graphs, inputs and caches."""
