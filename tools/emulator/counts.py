"""What each of tools/workloads.py costs in the Metal kernels: `python -m tools.emulator.counts`.

The least is one read of the inputs and one write of the outputs. A byte that two threads read
counts twice, although a cache would serve the second. The last three columns count what is slow on
Apple's GPUs: shuffles from computed lanes, and divisions and multiplications of 64 bits.
"""

from tools.stand_ins import Emulated, standing_in
from tools.workloads import workloads

# Elements. This is the smallest power of two at which rows of logits have their real length.
SIZE = 2**19
COLUMNS = (
    *("dispatches", "threadgroups", "KiB read", "least", "KiB written", "least"),
    *("computed shuffles", "64-bit divisions", "64-bit products, in thousands"),
)


def main(size=SIZE):
    print("| case |", " | ".join(COLUMNS), "|")
    print("|---|" + "--:|" * len(COLUMNS))
    for workload in workloads(size):
        with standing_in(Emulated()) as emulated:
            outputs = workload.run()
        counts = emulated.total_counts()
        read, written = (sum(x.nbytes for x in arrays) for arrays in (workload.operands, outputs))
        sizes = (counts.bytes_read, read, counts.bytes_written, written)
        cells = (counts.dispatches, counts.threadgroups, *(round(n / 1024) for n in sizes))
        products = round(counts.wide_multiplications / 1000)
        slow = (counts.computed_shuffles, counts.wide_divisions, products)
        print("|", " | ".join(map(str, (workload.name, *cells, *slow))), "|", flush=True)


if __name__ == "__main__":
    main()
