"""The priorities of attached batches. Those that a client can name fit in 32 bits with a sign."""

# Added to the priority of each request of an attached batch.
BACKGROUND_PRIORITY = 2**32


def is_background(priority: int) -> bool:
    return priority >= BACKGROUND_PRIORITY // 2
