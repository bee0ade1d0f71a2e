"""When a batch has more errors than `--max-error-rate` allows."""

from .outputs.row_counts import RowCounts

# The rate among fewer rows says little about the rest.
_MIN_ROWS = 100


def error_rate_failure(
    counts: RowCounts, limit: float | None, open_requests: int = 0
) -> str | None:
    """Open requests count as successes, since a refusal comes back long before an answer does."""
    failed, started = counts.errors.total(), counts.rows + open_requests
    if limit is None or failed / max(started, min(_MIN_ROWS, counts.size)) <= limit:
        return None
    return (
        f"{failed:,} of {started:,} requests failed, which is more than --max-error-rate {limit:g} "
        "allows. Mend the input or the flags, pass --retry-errors or raise the limit, and run the "
        "batch again, without --overwrite."
    )
