"""The OpenAPI schema and its page. Both work with no internet, and under any path of a proxy."""

from copy import deepcopy
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from specdec.server.http import service_of
from specdec.server.service import Service

router = APIRouter(include_in_schema=False)

_TEXT = "The house is wonderful."


@router.get("/docs")
async def page() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="specdec",
        swagger_js_url="swagger/swagger-ui-bundle.js",
        swagger_css_url="swagger/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


@router.get("/openapi.json")
@router.get("/spec")  # LibreTranslate's name for it
async def schema(request: Request) -> dict[str, Any]:
    service, described = service_of(request), deepcopy(request.app.openapi())
    paths = described["paths"]
    for path, example in _examples(service).items():
        [content] = paths[path]["post"]["requestBody"]["content"].values()
        if "file" not in (properties := content["schema"]["properties"]):
            content["example"] = example
            continue
        # The page fills a form from each field's example, and would invent the missing ones.
        for name in properties.keys() - {"file"}:
            properties[name] = {"type": "string", "example": example.get(name, "")} | {
                key: value for key, value in properties[name].items() if key == "description"
            }
    paths["/v1/models/{name}"]["get"]["parameters"][0]["example"] = service.models.all[0].name
    if service.config.api_key is not None:
        scheme = {"key": {"type": "http", "scheme": "bearer"}}
        described.setdefault("components", {})["securitySchemes"] = scheme
        described["security"] = [{"key": []}]
    return described | {"servers": [{"url": "."}]}


def _examples(service: Service) -> dict[str, dict[str, Any]]:
    """Requests that this server's models can answer."""
    source, target = service.models.usual_pair or ("en", "de")
    name, first = next(iter(service.by_name.items()))
    named = {"model": name}
    if pair := first.usual_pair:
        own = first.all[0].sources.get(pair[0]), first.all[0].targets[pair[1]]
        named |= {k: v for k, v in zip(("source_lang", "target_lang"), own, strict=True) if v}
    return {
        "/translate": {"q": _TEXT, "source": source, "target": target},
        "/translate_file": {"source": source, "target": target},
        "/detect": {"q": _TEXT},
        "/v1/completions": named | {"prompt": _TEXT},
        "/v1/chat/completions": named | {"messages": [{"role": "user", "content": _TEXT}]},
    }
