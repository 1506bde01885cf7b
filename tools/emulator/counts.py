"""What each of tools/workloads.py costs in the Metal kernels: `python -m tools.emulator.counts`.

The least is one read of the inputs and one write of the outputs. A byte that two threads read
counts twice, although a cache would serve the second.
"""

from tools.stand_ins import Emulated, standing_in
from tools.workloads import workloads

# Elements. This is the smallest power of two at which rows of logits have their real length.
SIZE = 2**19


def main(size=SIZE):
    print("| case | dispatches | threadgroups | KiB read | least | KiB written | least |")
    print("|---|" + "--:|" * 6)
    for workload in workloads(size):
        with standing_in(Emulated()) as emulated:
            outputs = workload.run()
        counts = emulated.total_counts()
        read, written = (sum(x.nbytes for x in arrays) for arrays in (workload.operands, outputs))
        sizes = (counts.bytes_read, read, counts.bytes_written, written)
        cells = (counts.dispatches, counts.threadgroups, *(round(n / 1024) for n in sizes))
        print("|", " | ".join(map(str, (workload.name, *cells))), "|", flush=True)


if __name__ == "__main__":
    main()
