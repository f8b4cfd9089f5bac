"""Write audit.json and the lists for `exclude`, and say what was found."""

from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from mixtune import console, files
from mixtune.audit.checks import Audit
from mixtune.audit.findings import KINDS, Finding
from mixtune.config.overrides import override
from mixtune.data import exclusions

FORMAT_VERSION = 1


def write(audit: Audit, path: Path) -> None:
    sources = {
        x.name: {"examples": len(x), "left_out": dict(x.left_out)}
        | ({"classes": x.classes} if x.classes else {})
        for x in audit.collections
    }
    found = [finding.to_dict() for finding in audit.findings]
    files.write_json(
        path, {"format_version": FORMAT_VERSION, "sources": sources, "notes": audit.notes, "findings": found}
    )


def write_lists(audit: Audit, folder: Path, cache_dir: str) -> dict[str, int]:
    """For each source with something new in its main list, the override that takes it, and how much is new.

    A list has what the source excludes already too, so it takes the place of the one before."""
    overrides = {}
    for source, item, excluded in audit.sources:
        by_kind: dict[str, set[int]] = defaultdict(set)
        for finding in audit.findings:
            by_kind[finding.kind].update(finding.to_exclude if finding.source is source else ())
        new = {record for kind, records in by_kind.items() if KINDS[kind].is_excluded for record in records}
        main = folder / f"{quote(source.name, safe='')}.json"
        exclusions.write(main, item, [*excluded, *new], cache_dir)
        for kind in KINDS:
            if (path := main.with_suffix(f".{kind}.json")).exists() or by_kind[kind]:
                exclusions.write(path, item, [*excluded, *by_kind[kind]], cache_dir)
        if new:
            overrides[override(f"{item.where}.exclude", str(main))] = len(new)
    return overrides


def described(finding: Finding) -> str:
    other = finding.other
    where = (
        ""
        if other in (None, finding.source)
        else f" ({'of' if finding.kind != 'conflict' else 'with'} {other and other.name})"
    )
    return KINDS[finding.kind].title + where


def show(audit: Audit) -> None:
    rows = [
        [f"{x.source.name}: {described(x)}", f"{len(x.records):,}" if x.records else "-"]
        for x in audit.findings
    ]
    if rows:
        console.table(["finding", "records"], rows)
    else:
        console.say("Nothing was found.")
    details = [f"source '{x.source.name}': {x.detail}." for x in audit.findings if x.detail]
    for line in details + audit.notes:
        console.say(f"- {line}")
