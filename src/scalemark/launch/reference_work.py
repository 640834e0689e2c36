"""The reference's fixed work, as a program. For each line that it reads, it prints its seconds.

It uses the standard library alone, so that no upgrade of a framework or of NumPy changes it.
A neighbour on the same physical core slows the interpreter more than it slows a training step,
and multiplying less. This mix of the two, with copying through the shared cache, follows a step.
"""

import sys
import time

# Raise it with any change to the work.
VERSION = 1
# A process that has just woken has cold caches, and is favoured by the scheduler.
UNTIMED_UNITS = 1
TIMED_UNITS = 5


def serve() -> None:
    values = [index / 7 for index in range(4096)] * 10
    source = bytearray(b"x") * (4 << 20)
    target = bytearray(source)
    factor = 7**6000

    def work(units: int) -> None:
        for _ in range(units):
            total = 0.0
            for value in values:
                total += value * value
            for _ in range(8):
                target[:] = source
            for _ in range(16):
                _ = factor * factor

    print("ready", flush=True)
    for _ in sys.stdin:
        work(UNTIMED_UNITS)
        start = time.perf_counter()
        work(TIMED_UNITS)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    serve()
