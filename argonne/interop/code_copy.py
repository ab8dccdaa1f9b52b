"""Copying the model's code and a plugin's into one flat folder, with relative imports, as transformers wants it."""

import ast
import re
import sys
from collections import defaultdict
from importlib.machinery import ModuleSpec
from importlib.metadata import packages_distributions
from importlib.util import decode_source, find_spec, resolve_name
from itertools import accumulate
from pathlib import Path

from argonne.interop.rebuild import PLUGIN_MODULE
from argonne.plugin import Plugin, reported

MODELING_MODULE = "modeling_argonne"

_FOR_PLUGINS = re.compile(r"argonne(\.(model\b.*|batch|errors))?")


def copy_code(plugin: Plugin | None) -> dict[str, str]:
    """The text of each file, by its name in the export."""
    copier = _Copier()
    copier.add("argonne.interop.modeling_argonne")
    if plugin:
        with reported(f"copying {plugin.name}"):
            copier.sources[PLUGIN_MODULE] = copier.rewritten(plugin.source or "", "")
    sources = copier.sources
    named = [f"    from .{name} import __doc__\n" for name in sorted(sources) if name != MODELING_MODULE]
    sources[MODELING_MODULE] += "\n\nif False:  # transformers fetches the files that are named so\n" + "".join(named)
    return {f"{name}.py": text for name, text in sources.items()}


def copy_name(module: str) -> str:
    if module == "argonne":
        return copy_name("argonne.interop.rebuild")
    if module.endswith(f".{MODELING_MODULE}"):
        return MODELING_MODULE
    if _is_ours(module):
        return "modeling_" + module.replace(".", "_")
    return f"{PLUGIN_MODULE}_" + module.replace(".", "_")


class _Copier:
    def __init__(self) -> None:
        self.sources: dict[str, str] = {}

    def add(self, module: str) -> str:
        """Copy a module, with those that it imports. Returns the copy's name."""
        name = copy_name(module)
        if name not in self.sources:
            self.sources[name] = ""  # imports may form a cycle
            spec = find_spec(module)
            assert spec
            if spec.origin:  # else it is a folder with no __init__.py
                self.sources[name] = self.rewritten(decode_source(Path(spec.origin).read_bytes()), spec.parent or "")
        return name

    def rewritten(self, source: str, package: str) -> str:
        """The same text, but for the statements that import one of our modules or one of the user's."""
        text = source.encode()  # ast counts columns in bytes
        line_starts = [0, 0, *accumulate(map(len, text.splitlines(keepends=True)))]
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            names = defaultdict(list)  # by the start of their statement
            for alias in node.names:
                opening, name = self._import_of(node, alias, package)
                names[opening].append(name)
            if any(opening.startswith(("from .", "raise")) for opening in names):
                statements = "; ".join(
                    f"{opening} {', '.join(filter(None, listed))}" for opening, listed in names.items()
                )
                start = line_starts[node.lineno] + node.col_offset
                end = line_starts[node.end_lineno or 0] + (node.end_col_offset or 0)
                text = text[:start] + statements.encode() + text[end:]
        return text.decode()

    def _import_of(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, package: str) -> tuple[str, str]:
        """The two halves of a statement that imports one name.

        What an export can't have raises only once it runs, since it may serve training alone.
        """
        name = ast.unparse(alias)
        module = alias.name
        opening = "import"
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            opening = f"from {module} import"
        if not _is_ours(module) and not _is_users(module):
            return opening, name
        if _is_ours(module) and not _is_ours(package) and not _FOR_PLUGINS.fullmatch(module):
            return f'raise ImportError("an export has no {module}")', ""
        bound = alias.asname or alias.name
        if "." in bound:
            return f'raise ImportError("an export needs `import {module} as NAME`")', ""
        if isinstance(node, ast.ImportFrom):
            if not _find(f"{module}.{alias.name}"):
                return f"from .{self.add(module)} import", name
            module += f".{alias.name}"
        return "from . import", f"{self.add(module)} as {bound}"


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "argonne"


def _is_users(module: str) -> bool:
    """Whether it is found here, and yet is neither Python's nor an installed package's."""
    top = module.partition(".")[0]
    spec = None if top in sys.stdlib_module_names else _find(top)
    if spec is None or "-packages" in str(spec.origin or spec.submodule_search_locations):
        return False
    return top not in packages_distributions() and _find(module) is not None


def _find(module: str) -> ModuleSpec | None:
    try:
        return find_spec(module)
    except ModuleNotFoundError:  # its parent is no package
        return None
