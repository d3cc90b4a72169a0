"""Check a mesh and a credential, and say how to mend what is wrong."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from cotal_sync.cli import checks, output, target
from cotal_sync.cli.checks import Finding
from cotal_sync.cli.probe import Probe
from cotal_sync.errors import CredentialError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target.add_link(parser)
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    findings = {}
    for name, finding in _examine(args):
        findings[name] = finding
        if not args.json:
            output.show(f"{finding.status:<4}  {name:<10}  {output.explain(finding.detail)}")
            if finding.remedy:
                output.show(f"{'':<18}remedy: {finding.remedy}")
    healthy = all(finding.status != "fail" for finding in findings.values())
    if args.json:
        rows = [
            {"check": name, **finding._asdict(), "detail": output.explain(finding.detail)}
            for name, finding in findings.items()
        ]
        output.show_json({"ok": healthy, "checks": rows})
    return 0 if healthy else 1


def _examine(args: argparse.Namespace) -> Iterator[tuple[str, Finding]]:
    try:
        mesh = target.Target(args.link, args, only_looks=True)
        with mesh.caller(**target.READ_ONLY) as endpoint:
            yield from checks.run_all(Probe(endpoint, mesh))
    except CredentialError as error:
        yield "credential", checks.failure(error)
