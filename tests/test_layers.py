"""The package's structure: what may import what."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "divergence"
FILES = sorted(PACKAGE.rglob("*.py"))
LAYERS = """errors dialect interrupts collector budgets files progress safety random_state numerics
program report graph rewriter backends watching pytorch comparison processing search mapper bisector
planner reproducer causes inquiry assemble explore pipelines rows api __init__ cli
__main__""".split()  # noqa: SIM905
# What a layer may not import, although it lies below.
APART = {"mapper": {"backends", "pytorch", "comparison"}, "causes": {"mapper", "bisector"}}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def imports(path, *, for_types=True):
    """Yield every module that a file imports, also within a function."""
    statements = ast.parse(path.read_text()).body
    if not for_types:
        statements = [each for each in statements if "if TYPE_CHECKING" not in ast.unparse(each)]
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            folder = PACKAGE.parent.joinpath(*node.module.split("."))
            for alias in node.names:
                is_module = (folder / f"{alias.name}.py").exists()
                yield f"{node.module}.{alias.name}" if is_module else node.module


def test_imports_point_down():
    for path in FILES:
        layer = name_of(path).split(".")[1]
        for name in imports(path):
            top, inner, *_ = [*name.split("."), "__init__"]
            assert top != "torch" or layer == "pytorch", path
            if top == "divergence":
                assert LAYERS.index(inner) <= LAYERS.index(layer), (path, name)
                assert inner not in APART.get(layer, ()), (path, name)


def test_mapper_reaches_no_backend_through_other_modules():
    mapper = [path for path in FILES if "mapper" in path.parts]
    paths, reached = {name_of(path): path for path in FILES}, [name_of(path) for path in mapper]
    for name in reached:
        assert name.split(".")[1] not in ("backends", "pytorch"), name
        reached += (paths.keys() & imports(paths[name], for_types=False)) - set(reached)
    for path in mapper:  # nor through what a Search or a Program holds
        assert not re.search(r"\.(graphs|backend|model|module|proto)\b", path.read_text()), path


def test_no_import_circle():
    graph = {name_of(path): set(imports(path)) for path in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(FILES)


def test_only_the_backends_test_for_a_backend():
    for path in FILES:
        if "backends" not in path.parts:
            assert not re.search(r"isinstance\(.*(Backend|Variant)", path.read_text()), path


def test_private_torch_calls_are_in_one_file():
    pattern = r"torch\.(\w+\.)*_[A-Za-z]\w*[.( ]|\._(cdata|schema)\b|_orig_mod"
    assert [path.name for path in FILES if re.search(pattern, path.read_text())] == ["private.py"]


def test_every_folder_says_what_it_is_for():
    for folder in {path.parent for path in FILES}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text())), folder


def test_import_is_light():
    code = (
        "import sys, divergence; print({'torch', 'onnxruntime', 'networkx', 'rich'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
