"""The long fault run. It exits with 1 if any property was violated."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.faults.report import summarise
from tests.faults.runner import run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--messages", type=int, default=1_000_000, help="the least number of receipts")
    add("--faults", type=int, default=200)
    add("--seed", type=int, default=1)
    add("--auth", action="store_true", help="use an authenticated mesh")
    add("--limit", type=float, default=1200, help="seconds after which the run is cut short")
    add("--keep", action="store_true", help="keep the history even if the run passes")
    options = vars(parser.parse_args())
    keep, started = options.pop("keep"), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="cotal-faults-"))
    print(f"history         {folder}", flush=True)
    report = summarise(*run(folder, **options))
    print(f"{report}\ntook            {time.monotonic() - started:.0f} s")
    if not (keep or report.violations):
        shutil.rmtree(folder)
    return 1 if report.violations else 0


if __name__ == "__main__":
    sys.exit(main())
