"""The check that opens every gRPC call, and the options of every channel."""

import hmac

from .handshake_pb2 import Hello

PROTOCOL = 7

# Hidden states and batches of long prompts pass gRPC's default limit of 4 MB. The parts talk
# inside one cluster, so a proxy in the environment must not apply.
GRPC_OPTIONS: tuple[tuple[str, int], ...] = (
    ("grpc.max_send_message_length", 1 << 30),
    ("grpc.max_receive_message_length", 1 << 30),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    # A server drops a caller that pings it more often than this.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)


def refusal(ours: Hello, theirs: Hello) -> str | None:
    """Why a caller must be refused, or None. Without the secret it learns nothing else."""
    if not hmac.compare_digest(ours.secret.encode(), theirs.secret.encode()):
        return "the call lacks this cluster's secret"
    if ours.protocol != theirs.protocol:
        return f"the caller speaks protocol {theirs.protocol}, and this part {ours.protocol}"
    if ours.model != theirs.model:
        return f"the caller serves {theirs.model}, and this part {ours.model}"
    if ours.shapes != theirs.shapes:
        return "the caller has another table of shapes: it was started with other engine flags"
    if ours.settings_digest != theirs.settings_digest:
        return "the caller was started with other engine flags"
    return None
