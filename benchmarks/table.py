"""The table of results, in Markdown."""

import statistics

from benchmarks.processes import OURS

HEAD = (
    "| Workload | Contender | Median | Spread | cotal_sync is | Target |\n"
    "|---|---|---:|---:|---:|---|"
)


def _figure(value):
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _spread(values):
    """Half the range, as a share of the median."""
    middle = statistics.median(values)
    return f"±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 and middle else ""


def _verdict(target, met):
    return f"{target}: {'met' if met else 'MISSED'}"


def rows(workload, samples):
    """``samples`` holds each contender's results, one for each round."""
    for metric, unit in workload.units.items():
        title = workload.name + (f", {metric}" if len(workload.units) > 1 else "") + f" ({unit})"
        ours = statistics.median(sample[metric] for sample in samples[OURS])
        ceiling = workload.ceiling
        if isinstance(ceiling, dict):
            ceiling = ceiling.get(metric)
        for contender, results in samples.items():
            values = [sample[metric] for sample in results]
            median, ratio, verdict = statistics.median(values), "", ""
            if contender is not OURS:
                lead = ours / median if metric == "rate" else median / ours
                ratio = f"{lead:.2f}x"
                if target := (workload.targets or {}).get(contender):
                    verdict = _verdict(f"{target}x", lead >= target)
            elif ceiling is not None:
                verdict = _verdict(f"within {ceiling}", median <= ceiling)
            cells = title, contender.name, _figure(median), _spread(values), ratio, verdict
            yield f"| {' | '.join(cells)} |"
            title = ""
