"""Time eagerly beside its peers, and print a Markdown table of ratios and targets."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from . import report
from .harness import Settings


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(report.ROWS)}")
    parser.add_argument("--quick", action="store_true", help="only check that the rows work")
    parser.add_argument("--match", default="", metavar="TEXT", help="only cases named with TEXT")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in report.ROWS]:
        parser.error(f"no row is named {unknown[0]!r}; choose among {', '.join(report.ROWS)}")
    for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they would pin BLAS to a slow kernel
        os.environ.pop(variable, None)

    settings, failed = Settings(options.quick, options.match), False
    print(report.heading(settings), flush=True)
    for row in options.rows or report.ROWS:
        # A new process for each row, so that no row inherits another's thread pools or heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                lines = process.submit(report.run_row, row, settings).result()
            except Exception as error:
                lines = [report.failure(f"all of {row}", error)]
        for line in lines:
            print(report.markdown(row, line), flush=True)
            failed |= line.verdict == report.FAILED
    return int(failed)  # a missed target is a finding; a wrong result is a failure


if __name__ == "__main__":
    sys.exit(main())
