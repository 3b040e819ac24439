"""Which code this is."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

PACKAGE = Path(__file__).parents[1]
INSTALLED = {"site-packages", "dist-packages"}
# Code that uses one of these may depend on more than its source and its import statements.
OPAQUE_BUILTINS = {"__import__", "eval", "exec"}
OPAQUE_NAMES = {
    *("__file__", "environ", "getenv", "importlib", "pkgutil", "runpy", "open", "read_bytes"),
    *("read_text", "read_csv", "imread", "fromfile", "genfromtxt", "load", "load_file", "loadtxt"),
}


def code_version(*plugins: str) -> str:
    """The release and a hash of the source, with that of the `module:Name` classes in `plugins`.

    Where that cannot be told, the version is equal to no other.
    """
    if not plugins:
        return _own_version()
    try:
        modules = {name.partition(":")[0].partition(".")[0] for name in plugins}
        return f"{_own_version()}+{_hash(_code_of(modules))}"
    except (ImportError, OSError, SyntaxError, ValueError):
        return f"{_own_version()}+unknown-{uuid4().hex}"


@cache
def _own_version() -> str:
    sources = (path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))
    return f"{version('raysegda')}+{_hash(sources)}"


def _hash(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12]


def _code_of(plugins: set[str]) -> Iterator[bytes]:
    """Each top-level module or package that the plug-ins lead to, without importing any."""
    names = sorted(plugins)
    for name in names:
        spec = find_spec(name)
        if spec is None:
            raise ImportError(name)
        places = [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]
        if name not in plugins and all(INSTALLED & set(place.parts) for place in places):
            # Too large to read. Installing a library again changes its folder's time.
            yield from (f"{name} {place.stat().st_mtime_ns}".encode() for place in places)
            continue
        for place in places:
            for file in [place] if place.is_file() else _modules_in(place):
                yield from (file.name.encode(), source := file.read_bytes())
                names += sorted(_imports(source) - {*names, *sys.stdlib_module_names, "raysegda"})


def _modules_in(package: Path) -> list[Path]:
    return sorted(path for path in package.rglob("*") if path.suffix in (".py", ".so"))


@lru_cache(maxsize=1024)
def _imports(source: bytes) -> set[str]:
    """Raises if they are not all that the module depends on, or if it is not Python source."""
    modules, builtins, names = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(str(node.module).partition(".")[0])
        elif isinstance(node, ast.Name):
            builtins.add(node.id)
        elif isinstance(node, ast.Attribute | ast.alias):
            names.add(node.name if isinstance(node, ast.alias) else node.attr)
    if builtins & OPAQUE_BUILTINS or (modules | builtins | names) & OPAQUE_NAMES:
        raise ImportError("It reads files or loads code as it runs.")
    return modules
