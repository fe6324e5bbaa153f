"""Looks for cliffs: scans and top-k over row lengths, and scatters over kinds of indices.

python -m benchmarks.wider_sweep
python -m benchmarks.wider_sweep 'top_k/*' --lengths 1000,50257 --backends eager,fuser
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import common, workload_job
from benchmarks.wider_workloads import Shapes
from benchmarks.workloads import F32, Input, Workload
from torch_fuser._inspect.measure import format_table

LENGTHS = "8,67,512,4099,32768,262144,1000000,16777216"
ELEMENTS = 1 << 24
SCATTERED_WIDTHS = (1, 128)
MOST_SLOWDOWN = 1.1  # against the better of eager and Inductor


def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def top_k(x: Tensor) -> Any:
    return x.topk(min(x.shape[-1] // 4, 50)).values


def index_add(x: Tensor, index: Tensor) -> Tensor:
    return x.new_zeros(len(x) // 4, x.shape[1]).index_add(0, index, x)


def uniform(shapes: Shapes, device: str) -> Tensor:
    return torch.randint(shapes[0][0] // 4, shapes[1], device=device)


def in_order(shapes: Shapes, device: str) -> Tensor:
    return uniform(shapes, device).sort().values


def repeated(shapes: Shapes, device: str) -> Tensor:
    return uniform(shapes, device) % 16


def points(lengths: Sequence[str]) -> list[Workload]:
    found = []
    for function in (cumsum, top_k):
        for length in map(int, lengths):
            x = Input((-(-ELEMENTS // length), length), (3, min(length, 5000)), F32)
            found.append(
                Workload(f"{function.__name__}/{length}", function.__name__, function, (x,))
            )
    for width in SCATTERED_WIDTHS:
        for draw in (uniform, in_order, repeated):
            rows = ELEMENTS // width
            inputs = Input((rows, width), (64, width), F32), Input((rows,), (64,), draw=draw)
            name = f"index_add/{draw.__name__}/{width}"
            found.append(Workload(name, "index_add", index_add, inputs, repeats=False))
    return found


def _is_cliff(results: dict[str, Any]) -> bool:
    others = [
        result["us"] for label, result in results.items() if label != "fuser" and "us" in result
    ]
    return bool(others) and results.get("fuser", {}).get("us", 0) > MOST_SLOWDOWN * min(others)


def main() -> None:
    parser = common.new_parser(__doc__)
    workload_job.add_flags(parser)
    parser.add_argument(
        "--lengths", type=common.comma_list, default=LENGTHS, help="each with 64 MiB of rows"
    )
    flags = common.parse(parser)
    workloads = common.select(flags.names, points(flags.lengths), lambda w: [w.name, w.family])
    record = workload_job.run_workloads(workloads, flags)
    workload_job.print_kernels(record)
    rows = [
        workload_job.table_row(name, results, record.facts["bytes_per_s"])
        | ({"cliff": "yes"} if _is_cliff(results) else {})
        for name, results in record.results.items()
    ]
    print(workload_job.LEGEND, format_table(rows), sep="\n\n")
    cliffs = sum("cliff" in row for row in rows)
    print(f"\nCliffs on {record.facts['device']}: {cliffs} of {len(rows)} points")
    record.finish()


if __name__ == "__main__":
    main()
