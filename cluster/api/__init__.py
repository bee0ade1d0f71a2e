"""The HTTP routes, as an ASGI application that knows nothing of Ray."""
