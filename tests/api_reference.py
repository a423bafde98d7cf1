"""Makes docs/reference/api.md from the docstrings, and lists the public signatures, for `make docs`."""

import inspect
import re
from pathlib import Path

import flash_data as fd

ROOT = Path(__file__).parents[1]
REFERENCE, PINNED = ROOT / "docs" / "reference" / "api.md", ROOT / "tests" / "public_api.txt"
# How slicers and fields are called from the package's other modules, and Lightning's own property.
INTERNAL = {"count_slices", "bounds", "count_is_fixed", "needed_from", "for_recording", "cut", "trainer"}
INTERNAL |= {"stored_spec", "to_value", "to_scaled_value", "from_stored", "in_evaluation"}
INTERNAL |= {"load", "traits", "owner", "epoch_size", "order", "may_repeat"}  # how the loader calls readers
INTERNAL |= {"equivalent", "demands", "adapt_reader", "fit", "learned", "load_state"}  # and how it runs Tasks
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):$", re.MULTILINE)


def public_objects():
    """Each public class and function, by the name users write."""
    everything = {f"fd.{name}": getattr(fd, name) for name in fd.__all__}
    yield from ((name, value) for name, value in everything.items() if not inspect.ismodule(value))
    for prefix, module in everything.items():
        if inspect.ismodule(module):
            yield from ((f"{prefix}.{name}", getattr(module, name)) for name in sorted(module.__all__))


def members(owner):
    """A class's public methods and properties, less those that come from another public class or library."""
    if owner is fd.protocol.Plan:  # its fields are public, and only the loader calls its methods
        return
    public = {id(value) for _, value in public_objects()} - {id(owner)}
    others = [
        base for base in owner.__mro__ if id(base) in public or not base.__module__.startswith("flash_data")
    ]
    for name in dir(owner):
        value = inspect.getattr_static(owner, name)
        own = not name.startswith("_") and hasattr(owner, name)
        own = own and not any(hasattr(base, name) for base in others)
        if own and name not in INTERNAL and (inspect.isroutine(value) or isinstance(value, property)):
            yield name, getattr(owner, name)


def signature(value):
    if not callable(value):
        return ""
    function = value
    if inspect.isclass(value):
        function = value.__init__
    if function is object.__init__:
        return "()"
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls", "saved")  # which only earlier checkpoints pass
    ]
    return re.sub(r"<function \w+ at \w+>", "...", str(inspect.Signature(parameters)))


def signatures():
    lines = []
    for name, value in public_objects():
        lines.append(name + signature(value))
        if inspect.isclass(value):
            lines += [f"{name}.{member}{signature(item)}" for member, item in members(value)]
    return "\n".join(lines) + "\n"


def markdown(docstring):
    """A docstring as Markdown: each entry of its sections becomes an item of a list."""
    summary, *sections = SECTION.split(docstring or "")
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [" ".join(entry.split()) for entry in re.split(r"\n {4}(?=\S)", body) if entry.strip()]
        items = [re.sub(r"^([\w*, ]+):", r"`\1`:", entry) for entry in entries]
        parts.append(("" if title == "Args" else f"{title}:\n\n") + "\n".join(f"- {item}" for item in items))
    return "\n\n".join(filter(None, parts))


def reference():
    parts = [
        "# API reference",
        "Made from the docstrings by `make docs`. Everything not listed here is private.",
    ]
    for name, value in public_objects():
        parts += [f"## {name}", f"`{name}{signature(value)}`", markdown(inspect.getdoc(value))]
        for member, item in members(value) if inspect.isclass(value) else ():
            parts += [f"### `{value.__name__}.{member}{signature(item)}`", markdown(inspect.getdoc(item))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    PINNED.write_text(signatures())
