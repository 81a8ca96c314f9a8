"""Checks a stub's requests and replies against its vendor's OpenAPI, Google discovery or AWS document.

The documents are their vendors' property, so they are read from the folder in GPUPROV_SCHEMAS.
"""
import functools
import json
import os
import pathlib
import re
import urllib.parse

from tests.clouds.service_model import ServiceModel


def from_openapi_30(value):
    """OpenAPI 3.0's dialect, as JSON Schema."""
    if isinstance(value, list):
        return [from_openapi_30(item) for item in value]
    if not isinstance(value, dict):
        return value
    plain = {key: from_openapi_30(item) for key, item in value.items()
             if not (key.startswith("exclusiveM") and isinstance(item, bool))}
    return {"anyOf": [plain, {"type": "null"}]} if value.get("nullable") is True else plain


def from_discovery_type(schema):
    if "$ref" in schema:
        return {"$ref": f"#/components/schemas/{schema['$ref']}"}
    plain = {key: schema[key] for key in ("type", "enum") if schema.get(key, "any") != "any"}
    if "pattern" in schema:
        plain["pattern"] = f"^(?:{schema['pattern']})$"
    if "properties" in schema:
        plain["properties"] = {key: from_discovery_type(item) for key, item in schema["properties"].items()}
        plain["additionalProperties"] = False
    for key in ("items", "additionalProperties"):
        if key in schema:
            plain[key] = from_discovery_type(schema[key])
    return plain


def from_discovery(document):
    def content(schema):
        return {"content": {"application/json": {"schema": from_discovery_type(schema)}}}

    paths = {}
    for resource in document["resources"].values():
        for method in resource["methods"].values():
            operation = paths.setdefault("/" + method["path"], {})[method["httpMethod"].lower()] = {
                "parameters": [{"name": name, "in": each["location"], "required": each.get("required")}
                               for name, each in {**document["parameters"], **method["parameters"]}.items()],
                "responses": {"200": content(method.get("response", {})), "default": {}}}
            if "request" in method:
                operation["requestBody"] = content(method["request"])
    schemas = {name: from_discovery_type(schema) for name, schema in document["schemas"].items()}
    return {"servers": [{"url": document["baseUrl"]}], "paths": paths, "components": {"schemas": schemas}}


class Document:
    def __init__(self, document):
        if "discoveryVersion" in document:
            document = from_discovery(document)
        elif document["openapi"].startswith("3.0"):
            document = from_openapi_30(document)
        self.document, self.checked = document, set()
        self.base = urllib.parse.urlsplit(document["servers"][0]["url"]).path.rstrip("/")

    def resolve(self, value):
        while "$ref" in value:
            keys = [key.replace("~1", "/") for key in urllib.parse.unquote(value["$ref"]).split("/")[1:]]
            value = functools.reduce(lambda parent, key: parent[key], keys, self.document)
        return value

    def find(self, request):
        for template in sorted(self.document["paths"], key=lambda path: path.count("{")):
            pattern = re.sub(r"\\{.*?\\}", "[^/]+", re.escape((self.base + template).rstrip("/")))
            item = self.document["paths"][template]
            if request.method.lower() in item and re.fullmatch(pattern, request.path.rstrip("/")):
                return template, item
        return request.path, None

    def body_problems(self, holder, text):
        import jsonschema
        content = self.resolve(holder).get("content", {})
        schema = next((each.get("schema") for kind, each in content.items() if "json" in kind), None)
        if schema is None:
            return
        try:
            value = json.loads(text)
        except ValueError:
            yield "not JSON"
            return
        whole = {"allOf": [schema], "components": self.document.get("components", {}),
                 "paths": self.document["paths"]}
        for error in jsonschema.Draft202012Validator(whole).iter_errors(value):
            yield f"{'.'.join(map(str, error.absolute_path))}: {error.message[-300:]}"

    def problems(self, request, status, data):
        template, item = self.find(request)
        label = f"{request.method} {template}"
        if not item:
            yield f"{label}: no such operation"
            return
        operation = item[request.method.lower()]
        parameters = [*item.get("parameters", []), *operation.get("parameters", [])]
        query = {each["name"]: each.get("required") for each in map(self.resolve, parameters)
                 if each["in"] == "query"}
        yield from (f"{label} query: {name} is unknown" for name in request.query if name not in query)
        yield from (f"{label} query: {name} is required" for name in query
                    if query[name] and name not in request.query)
        body = self.resolve(operation.get("requestBody", {}))
        if request.text and not body:
            yield f"{label} request: it takes no body"
        if request.text or body.get("required"):
            yield from (f"{label} request: {text}" for text in self.body_problems(body, request.text))
        responses = operation["responses"]
        response = responses.get(str(status), responses.get(f"{status // 100}XX", responses.get("default")))
        if response is None:
            yield f"{label} reply {status}: not listed"
        else:
            yield from (f"{label} reply {status}: {text}" for text in self.body_problems(response, data))


@functools.lru_cache
def document_named(name):
    document = json.loads((pathlib.Path(os.environ["GPUPROV_SCHEMAS"]) / name).read_text())
    return ServiceModel(document) if "shapes" in document else Document(document)


def unexplained(stub):
    """What the stub's document finds wrong, less its known differences. Nothing without the folder."""
    if not os.environ.get("GPUPROV_SCHEMAS") or not stub.schema:
        return []
    document, found = document_named(stub.schema), set()
    for request, status, data in stub.exchanges:
        key = (request.method, request.path, tuple(request.query), request.text, status, data)
        if key not in document.checked:
            document.checked.add(key)
            found.update(document.problems(request, status, data))
    return sorted(text for text in found if not any(re.search(known, text) for known in stub.differences))
