"""Each folder of csrc/ includes only those before it, as docs/architecture.md lists them."""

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
