"""Includes and imports point one way, as docs/architecture.md and docs/fx.md list the folders."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "csrc"
LAYERS = [
    *("support", "ir", "id_model", "program", "passes", "flat", "scheduler", "segmenter"),
    *("lowering", "codegen", "runtime", "torch", "python"),
]


def includes(pattern):
    """Each source file's folder and path, with each match of the pattern after an #include."""
    for path in sorted(SOURCES.rglob("*.*")):
        name = path.relative_to(SOURCES)
        for found in re.findall(rf"^#include {pattern}", path.read_text(), re.MULTILINE):
            yield name.parts[0], str(name), found


def test_every_folder_is_a_layer_and_is_documented():
    assert sorted(path.name for path in SOURCES.iterdir()) == sorted(LAYERS)
    page = (ROOT / "docs/architecture.md").read_text()
    assert re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE) == LAYERS


def test_includes_point_down():
    ours = [each for each in includes(r'"(\w+)/') if each[2] in LAYERS]
    assert len(ours) > 100
    assert not [each for each in ours if LAYERS.index(each[2]) > LAYERS.index(each[0])]


def test_only_the_last_two_layers_see_pytorch_or_python():
    users = {folder for folder, _, _ in includes("<(ATen|c10|torch|pybind11)/")}
    assert users == {"torch", "python"}


PACKAGE = ROOT / "torch_fuser"
# Each imports only those before it. A name stands for a module or a whole folder.
PYTHON_LAYERS = [
    *(
        "_library",
        "_options",
        "_stats",
        "_progress",
        "_exporting",
        "_artifacts",
        "_script",
        "_fake",
        "_overlaps",
        "_containers",
    ),
    *("_fused_module", "_fusion", "_fx.graph", "_fx.patches", "_fx.decompose", "_fx.optimize"),
    *(
        "_fx.execute",
        "_fx.training",
        "_fx.cache",
        "_fx.chunks",
        "_fx",
        "_op",
        "ops",
        "_fuse",
        "_inspect",
        "_backend",
    ),
]


def imports():
    """For each module, those of the package that it imports, inside its functions too."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
        if not path.stem.startswith("__")
    }
    found = {}
    for name, path in paths.items():
        tree = ast.parse(path.read_text())
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        named = {
            f"{s.module}{end}" for s in statements for a in s.names for end in ("", f".{a.name}")
        }
        found[name] = {other for other in paths if f"torch_fuser.{other}" in named}
    return found


def layer_of(module):
    return next(i for i, layer in enumerate(PYTHON_LAYERS) if f"{module}.".startswith(f"{layer}."))


def test_imports_point_down():
    pairs = [(module, other) for module, others in imports().items() for other in others]
    assert len(pairs) > 200
    assert not [pair for pair in pairs if layer_of(pair[1]) > layer_of(pair[0])]


def test_there_is_no_import_cycle():
    modules = imports()
    assert len(list(graphlib.TopologicalSorter(modules).static_order())) == len(modules)


def test_the_passes_are_documented_in_their_order():
    from torch_fuser._fx import pipeline

    page = (ROOT / "docs/fx.md").read_text()
    names = dict.fromkeys(each.name for each in (*pipeline.REWRITES, *pipeline.WRITES))
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`[^|]+)\|", page, re.MULTILINE)))
    assert [name for name in listed if name in names] == list(names)
