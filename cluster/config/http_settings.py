"""The settings that only an HTTP server has a use for."""

HTTP_ONLY = (
    "host",
    "port",
    "api_key",
    "ingress_replicas",
    "allow_unauthenticated",
    "allowed_origins",
    "allowed_methods",
    "allowed_headers",
    "allow_credentials",
    "shutdown_timeout",
    "otlp_traces_endpoint",
    "enable_admin_api",
    "admin_key",
    "allowed_weights_path",
    "profile_dir",
)
