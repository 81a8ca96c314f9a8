"""Checks form requests and XML replies of EC2's protocol against AWS's service model."""
import re
from xml.etree import ElementTree

SCALARS = {
    "boolean": "true|false", "integer": r"-?\d+", "long": r"-?\d+", "double": r"-?[\d.]+",
    "float": r"-?[\d.]+", "blob": "[A-Za-z0-9+/]*=*", "string": "(?s).*",
    "timestamp": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z",
}


def nested(form):
    """A.1.B=x as {"A": {"1": {"B": "x"}}}."""
    tree = {}
    for name, value in form.items():
        *parents, last = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree


def parameter_name(name, member):
    written = member.get("queryName", member.get("locationName", name))
    return written[0].upper() + written[1:]


def scalar_problems(shape, text, path):
    if not isinstance(text, str) or not re.fullmatch(SCALARS[shape["type"]], text):
        yield f"{path}: {text!r} is no {shape['type']}"
    elif text not in shape.get("enum", [text]):
        yield f"{path}: {text!r} is not one of its values"
    elif shape["type"] == "integer" and not shape.get("min", -2**31) <= int(text) <= shape.get("max", 2**31):
        yield f"{path}: {text} is out of range"


class ServiceModel:
    def __init__(self, document):
        self.document, self.shapes, self.checked = document, document["shapes"], set()

    def form_problems(self, holder, value, path):
        shape = self.shapes[holder["shape"]]
        if shape["type"] in SCALARS:
            yield from scalar_problems(shape, value, path)
        elif not isinstance(value, dict):
            yield f"{path}: it is no {shape['type']}"
        elif shape["type"] == "list":
            if set(value) != {str(number + 1) for number in range(len(value))}:
                yield f"{path}: a list counts from 1"
            for item in value.values():
                yield from self.form_problems(shape["member"], item, f"{path}.N")
        else:
            members = {parameter_name(name, each): (name, each) for name, each in shape["members"].items()}
            yield from (f"{path}.{key}: is unknown" for key in value if key not in members)
            for key, (name, member) in members.items():
                if key in value:
                    yield from self.form_problems(member, value[key], f"{path}.{key}")
                elif name in shape.get("required", []):
                    yield f"{path}.{key}: is required"

    def xml_problems(self, shape, element, path):
        if shape["type"] in SCALARS:
            yield from scalar_problems(shape, None if len(element) else element.text or "", path)
            return
        members = {each.get("locationName", name): each
                   for name, each in shape.get("members", {"member": shape.get("member")}).items()}
        for child in element:
            name = child.tag.rpartition("}")[2]
            if name in members:
                yield from self.xml_problems(self.shapes[members[name]["shape"]], child, f"{path}/{name}")
            elif name != "requestId":
                yield f"{path}/{name}: is unknown"

    def problems(self, request, status, data):
        action, form = request.path.lstrip("/"), nested(request.form)
        operation = self.document["operations"].get(action)
        if not operation:
            yield f"{action}: no such operation"
            return
        if (form.pop("Action"), form.pop("Version")) != (action, self.document["metadata"]["apiVersion"]):
            yield f"{action} request: another version"
        yield from self.form_problems(operation["input"], form, f"{action} request")
        if status != 200:
            return  # The model lists no errors.
        root = ElementTree.fromstring(data)
        if root.tag != f"{{{self.document['metadata']['xmlNamespace']}}}{action}Response":
            yield f"{action} reply: its root is {root.tag}"
        output = self.shapes[operation["output"]["shape"]] if "output" in operation else {
            "type": "structure", "members": {"return": {"shape": "Boolean"}}}
        yield from self.xml_problems(output, root, f"{action} reply")
