"""The page's files, which need no key, and the one route that tells it what it serves."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response

from ..deployments import DeploymentRouter
from ..http.responses import json_response

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FOLDER = Path(__file__).with_name("static")
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/ui/{file.name}": file
    for file in sorted(_FOLDER.iterdir())
    if file.suffix in _MEDIA_TYPES
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # With no policy allowed, the browser refuses every call that would read a string as HTML.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def add_live_page(app: FastAPI, router: DeploymentRouter) -> None:
    for route, file in PAGE_FILES.items():
        app.add_route(route, _file_endpoint(file), include_in_schema=False)

    @app.get("/ui/config", include_in_schema=False)
    async def config() -> Response:
        engine_config = router.primary.frontend.engine_config
        return json_response(
            {
                "model": engine_config.served_names[0],
                "hardware": str(engine_config.parallel_config),
                "generates": engine_config.spec.pooling is None,
                "max_logprobs": engine_config.settings.max_logprobs,
            }
        )


def _file_endpoint(file: Path) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def send_file(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return send_file
