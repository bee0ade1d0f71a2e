"""Reading the table of shapes."""

from bisect import bisect_left
from collections.abc import Sequence


def bucket_for(count: int, buckets: Sequence[int]) -> int:
    """The smallest of the ascending `buckets` that holds `count`."""
    index = bisect_left(buckets, count)
    if index == len(buckets):
        raise ValueError(f"{count} fits none of the buckets {list(buckets)}")
    return buckets[index]
