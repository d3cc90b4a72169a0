"""Runs the workloads in interleaved rounds, each sample on a new broker, and prints a table."""

import argparse
from importlib.util import find_spec

from benchmarks import table
from benchmarks.processes import NODE, OURS, prepare_node
from benchmarks.redis_server import celery_can_run
from benchmarks.workloads import WORKLOADS


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads whose names hold any of these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every message count")
    parser.add_argument("--without", action="append", default=[], help="leave out such contenders")
    return parser.parse_args()


def _measure(workload, contenders, rounds, scale):
    samples = {contender: [] for contender in contenders}
    for number in range(min(rounds, workload.most_rounds)):
        # A different one goes first each time, so that none always follows the same rival.
        first = number % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            samples[contender].append(workload.sample(contender, scale))
    return samples


def main():
    arguments = _arguments()
    without = arguments.without
    if NODE.name not in without and not prepare_node():
        without.append(NODE.name)
    if not celery_can_run():
        without.append("Celery")
    without += [rival for rival in ("Dask", "joblib") if not find_spec(rival.lower())]
    print(table.HEAD)
    for workload in WORKLOADS:
        if not arguments.only or any(part in workload.name for part in arguments.only):
            contenders = [
                contender
                for contender in workload.contenders
                if contender is OURS or not any(part in contender.name for part in without)
            ]
            samples = _measure(workload, contenders, arguments.rounds, arguments.scale)
            print(*table.rows(workload, samples), sep="\n", flush=True)


if __name__ == "__main__":
    main()
