"""The long fault run. It exits with 1 if any property was violated."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.faults import plan
from tests.faults.report import summarise
from tests.faults.runner import run


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--messages", type=int, default=1_000_000, help="the least number of receipts")
    add("--faults", type=int, default=200)
    add("--seed", type=int, default=1)
    add("--auth", action="store_true", help="use credentials")
    add("--cluster", action="store_true", help="use three nodes, three replicas and credentials")
    add("--ack-wait", type=float, help="seconds; the default is 60 on a cluster, and otherwise 2")
    add("--limit", type=float, default=1800, help="seconds after which the run is cut short")
    add("--keep", action="store_true", help="keep the history even if the run passes")
    return parser.parse_args()


def main():
    args = parse_arguments()
    usual_wait = plan.DEFAULT_ACK_WAIT if args.cluster else plan.SHORT_ACK_WAIT
    setup = plan.Setup(args.auth or args.cluster, args.cluster, args.ack_wait or usual_wait)
    started = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="cotal-faults-"))
    print(f"history         {folder}", flush=True)
    history, streams = run(
        folder, setup, messages=args.messages, faults=args.faults, seed=args.seed, limit=args.limit
    )
    report = summarise(history, streams, auth=setup.auth)
    print(f"{report}\ntook            {time.monotonic() - started:.0f} s")
    if not (args.keep or report.violations):
        shutil.rmtree(folder)
    return 1 if report.violations else 0


if __name__ == "__main__":
    sys.exit(main())
