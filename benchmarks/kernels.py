"""Times the reference workloads under eager, Inductor and the fuser, and checks the results.

python -m benchmarks.kernels
python -m benchmarks.kernels further
python -m benchmarks.kernels quantize scatter scan select
python -m benchmarks.kernels wide 'rope*' --backends fuser --profile --registers
python -m benchmarks.kernels repeat_then_math --variant TORCH_FUSER_DISABLE=move_repeats
"""

import statistics

from benchmarks import common, workload_job
from benchmarks.further_workloads import FURTHER_WORKLOADS
from benchmarks.wider_workloads import WIDER_WORKLOADS
from benchmarks.workloads import WORKLOADS, Workload
from torch_fuser._inspect.measure import format_table


def _mean_row(title: str, workloads: list[Workload], record: common.Record) -> dict[str, str]:
    """A mean that would leave out a failed workload is not given."""
    results, bandwidth = record.results, record.facts["bytes_per_s"]
    means = {}
    for label in results[workloads[0].name]:
        shares = [workload_job.share(results[w.name][label], bandwidth) for w in workloads]
        if None not in shares:
            means[label] = statistics.geometric_mean(shares)
    if "fuser" in means and "inductor" in means:
        means["speed-up"] = means["fuser"] / means["inductor"]
    return {"workload": f"{title} ({len(workloads)})"} | {k: f"{v:.3f}" for k, v in means.items()}


def main() -> None:
    parser = common.new_parser(__doc__)
    workload_job.add_flags(parser)
    flags = common.parse(parser)
    offered = WORKLOADS + FURTHER_WORKLOADS + WIDER_WORKLOADS if flags.names else WORKLOADS
    workloads = common.select(flags.names, offered, lambda w: [w.name, w.family])
    record = workload_job.run_workloads(
        workloads, flags, families={w.name: w.family for w in workloads}
    )

    bandwidth = record.facts["bytes_per_s"]
    rows = [workload_job.table_row(*item, bandwidth) for item in record.results.items()]
    rows.append({})
    for family in dict.fromkeys(workload.family for workload in workloads):
        rows.append(_mean_row(family, [w for w in workloads if w.family == family], record))
    rows.append(_mean_row("all", workloads, record))
    workload_job.print_kernels(record)
    print(f"\nOn {record.facts['device']}, where a large copy moves {bandwidth / 1e12:.3g} TB/s.")
    print(workload_job.LEGEND, "The last rows are geometric means.\n")
    print(format_table(rows))
    record.finish()


if __name__ == "__main__":
    main()
