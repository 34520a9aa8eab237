"""Which of the runner's files may import which."""

import ast
import graphlib
from pathlib import Path

RUNNER = Path(__file__).parents[2] / "python/umbel/runner"
# A folder imports only from itself and from those before it.
FOLDERS = ["compat", "channel", "app", "files", "record", "checkpoint", "client", "server"]
IMPORTING_CALLS = ("__import__", "find_spec", "import_module")
SOURCES = {
    path.relative_to(RUNNER): ast.parse(path.read_bytes()) for path in RUNNER.glob("*/**/*.py")
}


def own_imports(file):
    """The runner's files that one imports, also inside functions and only for their types."""
    for node in ast.walk(SOURCES[file]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                yield (base / name.name if (RUNNER / base).is_dir() else base).with_suffix(".py")


def other_imports(file):
    for node in ast.walk(SOURCES[file]):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTING_CALLS):
            yield from (str(it.value) for it in ast.walk(node) if isinstance(it, ast.Constant))


def test_folders_depend_on_each_other_in_one_direction():
    backwards = [
        f"{file} imports {other}"
        for file in SOURCES
        for other in own_imports(file)
        if FOLDERS.index(other.parts[0]) > FOLDERS.index(file.parts[0])
    ]
    assert backwards == []


def test_no_files_import_each_other():
    graph = {file: set(own_imports(file)) for file in SOURCES}
    # Sorting raises an error that names the files of a cycle.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)


def test_only_compat_imports_flwr():
    importers = {
        file.parts[0]
        for file in SOURCES
        if any(name.partition(".")[0] == "flwr" for name in other_imports(file))
    }
    assert importers == {"compat"}
