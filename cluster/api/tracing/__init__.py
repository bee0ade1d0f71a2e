"""OpenTelemetry traces. Only a server with --otlp-traces-endpoint imports these modules."""
