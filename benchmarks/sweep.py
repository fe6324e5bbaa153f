"""Looks for cliffs: RMSNorm, layer norm and softmax over widths, with many rows and with few.

python -m benchmarks.sweep --json sweep.json --plot sweep.png
python -m benchmarks.sweep 'softmax.train/*' --widths 4096,4099 --backends fuser
python -m benchmarks.sweep --load sweep.json --plot sweep.png
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks import common, workload_job
from benchmarks.workloads import Input, Workload, layer_norm, rms_norm, softmax
from torch_fuser._inspect.measure import format_table

VECTORS = {rms_norm: 1, layer_norm: 2, softmax: 0}  # how many each takes beside the rows
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
WIDTHS = "32,67,128,512,1023,2048,4099,8192,16384,32768,50257,65536,131072,262144"
FEW_ROWS = "8x4096,8x262144,64x262144"
INPUT_BYTES = 64 << 20
# A point that moves this much is a cliff if it is under this share and slower than Inductor.
LARGE_BYTES, LEAST_SHARE = 64e6, 0.75


def _points(flags: argparse.Namespace) -> list[tuple[Workload, dict[str, Any]]]:
    points = []
    for function, train, dtype_name in itertools.product(VECTORS, (False, True), DTYPES):
        dtype, series = DTYPES[dtype_name], f"{function.__name__}{'.train' * train}/{dtype_name}"
        shapes = [(INPUT_BYTES // dtype.itemsize // int(w), int(w), False) for w in flags.widths]
        shapes += [(*map(int, shape.split("x")), True) for shape in flags.few_rows]
        for rows, width, is_few in shapes:
            vectors = [Input((width,), (width,), dtype)] * VECTORS[function]
            inputs = (Input((rows, width), (3, width), dtype), *vectors)
            workload = Workload(f"{series}/{rows}x{width}", series, function, inputs, train)
            points.append((workload, {"series": series, "width": width, "few_rows": is_few}))
    return common.select(flags.names, points, lambda point: [point[0].name, point[0].family])


def _is_cliff(results: dict[str, Any], bandwidth: float) -> bool:
    fuser = results.get("fuser", {})
    if "us" not in fuser or fuser["bytes"] < LARGE_BYTES:
        return False
    is_slower = fuser["us"] > results.get("inductor", {}).get("us", 0)
    return is_slower and workload_job.share(fuser, bandwidth) < LEAST_SHARE


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    series = list(dict.fromkeys(point["series"] for point in run["points"].values()))
    columns = min(4, len(series))
    rows = -(-len(series) // columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * rows + 0.4), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for axes, title in zip(grid.flat, series):
        points = {name: point for name, point in run["points"].items() if point["series"] == title}
        for number, label in enumerate(run["results"][next(iter(points))]):
            for is_few, style in ((False, ".-"), (True, "x")):
                line = [
                    (
                        point["width"],
                        workload_job.share(run["results"][name][label], run["bytes_per_s"]),
                    )
                    for name, point in points.items()
                    if point["few_rows"] == is_few
                ]
                line.sort(key=lambda pair: pair[0])
                axes.plot(*zip(*line), style, color=f"C{number}", label=None if is_few else label)
        axes.axhline(LEAST_SHARE, color="gray", linewidth=0.5)
        axes.set(title=title, ylim=(0, 1.1))
        axes.set_xscale("log", base=2)
    grid[0, 0].legend(loc="lower left")
    figure.supxlabel(f"Width, on {run['device']}. Crosses have few rows.")
    figure.supylabel("Share of the floor")
    figure.savefig(path, dpi=80)


def _report(run: dict[str, Any], path: Path | None) -> None:
    bandwidth, rows = run["bytes_per_s"], []
    for name, results in run["results"].items():
        rows.append(workload_job.table_row(name, results, bandwidth))
        if _is_cliff(results, bandwidth):
            rows[-1]["cliff"] = "yes"
    print(workload_job.LEGEND, format_table(rows), sep="\n\n")
    print(
        f"\nCliffs on {run['device']}: {sum('cliff' in row for row in rows)} of {len(rows)} points"
    )
    if path is not None:
        plot(run, path)


def main() -> None:
    parser = common.new_parser(__doc__)
    workload_job.add_flags(parser)
    add = parser.add_argument
    add("--widths", type=common.comma_list, default=WIDTHS, help="each with 64 MiB of rows")
    add("--few-rows", type=common.comma_list, default=FEW_ROWS, help="more shapes, as ROWSxWIDTH")
    add("--plot", type=Path, help="draw the shares to this image")
    add("--load", type=Path, help="measure nothing, and report this JSON file")
    parser.set_defaults(backends=["inductor", "fuser"])
    flags = common.parse(parser)
    if flags.load:
        _report(json.loads(flags.load.read_text()), flags.plot)
        return
    points = _points(flags)
    facts = {workload.name: point for workload, point in points}
    record = workload_job.run_workloads([workload for workload, _ in points], flags, points=facts)
    workload_job.print_kernels(record)
    _report(record.facts | {"results": record.results}, flags.plot)
    record.finish()


if __name__ == "__main__":
    main()
