"""Reading a YAML file of settings. Values stay text, since each setting has its own type: `0100` is not octal."""

from itertools import count
from pathlib import Path
from typing import Any

import yaml

from argonne.errors import UserError, first_line

MAX_VALUES = 200_000  # with aliases expanded, which can multiply a few lines into billions

_STANDARD_TAG = "tag:yaml.org,2002:"


def read_yaml(path: str, flag: str) -> Any:
    """Dicts, lists, text and None. A key given twice is an error, also if one has dashes for underscores."""
    counter = count()

    def build(node: yaml.Node) -> Any:
        tag = node.tag.removeprefix(_STANDARD_TAG)
        if next(counter) > MAX_VALUES:
            raise UserError(f"{path}: it holds over {MAX_VALUES:,} values, once its aliases are expanded")
        if not tag.isalpha():
            raise UserError(f"{path}: line {node.start_mark.line + 1}: the tag {tag} is not allowed")
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return None if tag == "null" else node.value
        values = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            name = build(key)
            if not isinstance(name, str):
                raise UserError(f"{path}: line {line}: a key must be a name")
            same = name.replace("-", "_")
            if same in lines:
                raise UserError(f"{path}: {name} is given twice, on lines {lines[same]} and {line}. Remove one.")
            lines[same] = line
            values[name] = build(value)
        return values

    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
        return root and build(root)
    except OSError as error:
        raise UserError(f"{flag} {path} can't be read: {error.strerror}.") from error
    except RecursionError:
        raise UserError(f"{path}: it is nested too deeply, or an alias holds itself") from None
    except yaml.MarkedYAMLError as error:
        line = (error.context_mark or error.problem_mark).line + 1  # type: ignore[union-attr]
        raise UserError(f"{path}: it is not valid YAML at line {line} ({error.problem})") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path}: it is not valid YAML ({first_line(error)}). Save it as UTF-8.") from error
