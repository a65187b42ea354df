"""Reading and writing the YAML and JSON files that people edit."""

import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError

from ..errors import InputError, first_line

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
        if path.suffix.lower() == ".json":
            return json.loads(content, object_pairs_hook=_without_repeats)
        with warnings.catch_warnings(action="ignore"):
            _check_size(content)
            return YAML(typ="safe", pure=True).load(content)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem or error.context)[:200]
        if isinstance(error, DuplicateKeyError):
            problem = problem.partition(" with value")[0] + "; keep one"
        elif "\N{NO-BREAK SPACE}".encode() in content:
            problem += "; the file has no-break spaces, as pasted text often does: retype them"
        elif "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise InputError(f"{path}: line {mark.line + 1}: {problem}") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested deeper than the limit of {MAX_DEPTH}") from error
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        # Besides its own errors, ruamel lets Python's escape for malformed tags, dates, escapes and keys.
        hint = "; save it as UTF-8" if isinstance(error, UnicodeError) or "#x" in str(error) else ""
        raise InputError(f"{path}: {first_line(error)}{hint}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'found duplicate key "{key}"; keep one')
        result[key] = value
    return result


def _check_size(content: bytes) -> None:
    """Refuse deep nesting and alias bombs before any value is built."""
    values = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"line {event.start_mark.line + 1}: alias *{event.anchor} contains itself")
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        else:
            values += 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"is nested deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES:
            raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values, counting those behind aliases")


def to_yaml(document: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def with_relative_paths(document: Any, folder: Path) -> Any:
    """Rewrite each node's `weights` to be read from a file in `folder`."""
    for node in document.get("nodes", {}).values():
        if node.get("weights"):
            node["weights"] = os.path.relpath(node["weights"], folder.resolve())
    for stage in document.get("stages", {}).values():
        with_relative_paths(stage, folder)
    return document
