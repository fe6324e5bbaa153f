"""The tool that shows a refactoring to change no program or kernel."""

import json
import shutil

import pytest

from benchmarks import snapshot


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    folder = tmp_path_factory.mktemp("before")
    snapshot.capture(folder / "calls", ["column_sum", "rms_norm.symbolic"])
    snapshot.plan(folder / "calls", folder / "plans", ["sm_90", "tiny"])
    return folder


def test_it_holds_programs_kernels_launches_and_guards(before):
    (call,) = json.loads((before / "calls/rms_norm.symbolic.json").read_text())["calls"]
    assert "%0 = tensor dynamic(0)" in call["program"]
    symbolic = (before / "plans/rms_norm.symbolic.sm_90.txt").read_text()
    assert "\nguard " in symbolic and "\nlaunch s0 x 1 blocks" in symbolic
    static = (before / "plans/column_sum.sm_90.txt").read_text()
    assert static.count("FUSER_KERNEL") == 2 and "guard" not in static
    assert static != (before / "plans/column_sum.tiny.txt").read_text()


def test_compare_names_what_changed(before, tmp_path, capsys):
    after = shutil.copytree(before, tmp_path / "after")
    assert snapshot.compare(before, after, lines=20)
    changed = after / "plans/column_sum.tiny.txt"
    changed.write_text(changed.read_text().replace("Sum::add", "Prod::add"))
    (after / "calls/column_sum.json").unlink()
    assert not snapshot.compare(before, after, lines=20)
    said = capsys.readouterr().out
    assert "plans/column_sum.tiny.txt differs" in said and "Prod::add" in said
    assert "calls/column_sum.json is only in" in said and "2 of 6 files differ" in said
