"""What a worker checks before it serves: collectives, the order of shards, and each kernel.

A fault in any of them would give fluent, wrong text. All hosts of a stage run these programs
together, on the same seeded values.
"""
