"""Writes api.md from the docstrings. Run ``python docs/generate_api.py`` after changing any."""

import inspect
import operator
import re
import types
import typing
from pathlib import Path

import attrs

import cotal_sync
import cotal_sync.testing

PAGE = Path(__file__).with_name("api.md")
FIRST = ("connect", "CotalEndpoint", "Delivery")
MAIN_CALLS = (
    "connect",
    "CotalEndpoint.from_env",
    "CotalEndpoint.ask",
    "CotalEndpoint.ask_role",
    "CotalEndpoint.conversation",
    "Conversation.send",
    "Turn.result",
    "CotalEndpoint.on_turn",
    "CotalEndpoint.batch",
    "Batch.to_frame",
    "CotalEndpoint.unicast",
    "CotalEndpoint.multicast",
    "CotalEndpoint.on_task",
    "Delivery.reply",
    "CotalEndpoint.serve_forever",
    "CotalEndpoint.health",
    "CotalEndpoint.stop",
)
INTRODUCTION = """\
# API reference

This page is generated from the docstrings by `python docs/generate_api.py`. Durations are
seconds, and stamps are epoch milliseconds. [Concepts](concepts.md) defines the words.
"""


def markdown(docstring):
    """Turn reST literals into code spans, and Google-style sections into lists."""
    lines = []
    section = None
    for line in (docstring or "").replace("``", "`").splitlines():
        entry = re.fullmatch(r"    (\*{0,2}\w+): (.*)", line)
        if line in ("Args:", "Returns:", "Raises:", "Attributes:"):
            section = line
            lines += [f"**{line[:-1]}**", ""]
        elif not line.startswith(" "):
            section = None
            lines.append(line.removesuffix(":") if line.endswith("::") else line)
        elif section == "Returns:":
            lines.append(line.strip())
        elif section:
            lines.append(f"- `{entry[1]}`: {entry[2]}" if entry else f"  {line.strip()}")
        else:
            lines.append(line)
    return "\n".join(lines)


def own_docstring(value):
    return markdown(inspect.cleandoc(value.__doc__ or ""))


def signature(name, function):
    """The signature as it is written in the source, one parameter to a line if it is long."""
    found = inspect.signature(function)
    kept = list(found.parameters.values())
    if kept and kept[0].name in ("self", "cls"):
        del kept[0]
    parameters = []
    for each in kept:
        if each.kind is each.KEYWORD_ONLY and not any(p.startswith("*") for p in parameters):
            parameters.append("*")
        text = str(each.replace(annotation=each.empty, default=each.empty))
        if each.annotation is not each.empty:
            text += f": {each.annotation}"
        if each.default is not each.empty:
            text += f" = {each.default!r}"
        parameters.append(text)
    result = found.return_annotation
    arrow = "" if result in (found.empty, "None") else f" -> {result}"
    line = f"{name}({', '.join(parameters)}){arrow}"
    if len(line) > 100:
        line = f"{name}(\n" + "".join(f"    {text},\n" for text in parameters) + f"){arrow}"
    return f"```text\n{line}\n```"


def fields(classes):
    annotations = {}
    for cls in classes:
        if cls.__module__.startswith("cotal_sync"):
            annotations |= inspect.get_annotations(cls)
    for name, annotation in annotations.items():
        if not name.startswith("_"):
            yield f"- `{name}: {getattr(annotation, '__forward_arg__', annotation)}`"


def describe_class(name, cls):
    if "__init__" in vars(cls) and name in ("CotalEndpoint", "LocalMesh"):
        yield signature(name, cls.__init__)
    yield own_docstring(cls)
    if attrs.has(cls) or typing.is_typeddict(cls) or inspect.get_annotations(cls):
        yield "\n".join(fields(reversed(cls.__mro__)))
    for member, value in vars(cls).items():
        function = getattr(value, "__func__", value)
        if member.startswith("_"):
            continue
        if isinstance(value, property):
            yield f"#### `{name}.{member}`"
            yield f"`{value.fget.__annotations__['return']}`. {own_docstring(value)}"
        elif isinstance(function, types.FunctionType):
            yield f"#### `{name}.{member}()`"
            yield signature(member, function)
            yield own_docstring(function)


def describe_errors(errors):
    yield "## Errors"
    yield "[One table](reference.md#errors) gives the code and the base classes of each."
    for error in sorted(errors, key=lambda error: inspect.getsourcelines(error)[1]):
        yield f"### `{error.__name__}`"
        yield own_docstring(error)
        yield "\n".join(fields([error]))


def describe_package(package):
    yield f"## `{package.__name__}`"
    names = sorted(package.__all__, key=lambda name: (*FIRST, name).index(name))
    errors = []
    aliases = ["| Type | Values |", "|---|---|"]
    for name in names:
        value = getattr(package, name)
        if typing.get_origin(value):
            members = typing.get_args(value)
            shown = ", ".join(f"`{getattr(each, '__name__', each)}`" for each in members)
            aliases.append(f"| `{name}` | {shown} |")
        elif inspect.isclass(value) and issubclass(value, Exception):
            errors.append(value)
        elif inspect.isclass(value):
            yield f"### `{name}`"
            yield from describe_class(name, value)
        else:
            yield f"### `{name}()`"
            yield signature(name, value)
            yield own_docstring(value)
    if errors:
        yield "## Type aliases"
        yield "\n".join(aliases)
        yield from describe_errors(errors)


def describe_main_calls():
    yield "## The calls that most programs need"
    rows = ["| Call | Use it to |", "|---|---|"]
    for name in MAIN_CALLS:
        summary = own_docstring(operator.attrgetter(name)(cotal_sync)).splitlines()[0]
        rows.append(f"| [`{name}()`](#{name.lower().replace('.', '')}) | {summary} |")
    yield "\n".join(rows)
    yield (
        "The rest of the page has every public name: [the library](#cotal_sync), its "
        "[errors](#errors), and [the tools for tests](#cotal_synctesting)."
    )


def render():
    blocks = [
        *describe_main_calls(),
        *describe_package(cotal_sync),
        *describe_package(cotal_sync.testing),
    ]
    return "\n".join([INTRODUCTION, *(f"{block}\n" for block in blocks if block)])


if __name__ == "__main__":
    PAGE.write_text(render())
