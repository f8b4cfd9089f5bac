"""An audit as one HTML page, with no script and nothing to fetch."""

import difflib
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.audit import output, sensitive
from mixtune.audit.checks import Audit
from mixtune.audit.collection import Collection
from mixtune.audit.findings import KINDS, Case, Finding
from mixtune.report.writing import filled

_CASES, _CLASSES, _NUMBERS = 5, 12, 20  # That are shown.
_SHOWN = 480  # Characters of a prompt or a reply.
_MARGIN = 4096  # Around those, so that a key is masked whole.
Marked = list[tuple[str, bool]]  # Runs of text, and whether the other side lacks each.


def _excerpt(text: str) -> str:
    half = _SHOWN // 2
    text = sensitive.shown(text if len(text) < 4 * _MARGIN else f"{text[:_MARGIN]} {text[-_MARGIN:]}")
    return text if len(text) <= _SHOWN + 20 else f"{text[:half]} […] {text[-half:]}"


def _marked(text: str, other: str | None) -> Marked:
    ours, theirs = (re.findall(r"\w+|\W", part) for part in (text, other or text))
    folded = [[word.casefold() for word in side] for side in (ours, theirs)]
    matcher = difflib.SequenceMatcher(None, folded[0], folded[1], autojunk=False)
    runs = (("".join(ours[start:end]), tag != "equal") for tag, start, end, _, _ in matcher.get_opcodes())
    return [(run, differs and any(map(str.isalnum, run))) for run, differs in runs if run]


def _sides(finding: Finding, case: Case) -> list[dict[str, Any]]:
    places = [(finding.source, case.at)]
    places += [(finding.other, case.match)] if finding.other else []
    texts = [[_excerpt(part or "") for part in source.texts.text(at)] for source, at in places]
    return [
        {"source": source.name, "record": int(source.records[at]), "parts": list(map(_marked, ours, theirs))}
        for (source, at), ours, theirs in zip(places, texts, texts[::-1], strict=True)
    ]


def _histogram(lengths: np.ndarray) -> dict[str, Any] | None:
    """On a logarithmic scale, with two bars for each doubling."""
    if not len(lengths := lengths[lengths > 0]):
        return None
    counts = np.bincount((2 * np.log2(lengths)).astype(int).clip(max=33), minlength=34)
    return {
        "bars": (counts / counts.max()).tolist(),
        "median": int(np.median(lengths)),
        "most": int(lengths.max()),
    }


def _profile(source: Collection) -> dict[str, Any]:
    names = ("text" if source.texts.is_plain.all() else "prompt", "reply", "rejected reply")
    lengths = {name: _histogram(column) for name, column in zip(names, source.lengths.T, strict=True)}
    if source.classes:
        del lengths["reply"]
    classes = [(name, count, count / len(source)) for name, count in source.classes.items()]
    return {
        "source": source,
        "lengths": lengths,
        "classes": classes[:_CLASSES],
        "more": len(classes[_CLASSES:]),
    }


def _overlap(audit: Audit) -> dict[tuple[str, str], int]:
    """How many records of the first have a copy in the second."""
    shared: dict[tuple[str, str], set[int]] = defaultdict(set)
    for finding in audit.findings:
        if finding.kind in ("duplicate", "leak") and (other := finding.other):
            shared[finding.source.name, other.name].update(finding.records)
            if other is not finding.source:
                shared[other.name, finding.source.name].update(
                    other.records[[x.match for x in finding.cases]].tolist()
                )
    return {pair: len(records) for pair, records in shared.items()}


def render(audit: Audit, overrides: dict[str, int]) -> str:
    findings = [
        {
            "finding": finding,
            "title": output.described(finding),
            "advice": KINDS[finding.kind].advice,
            "records": finding.records,
            "cases": [(case.remark, _sides(finding, case)) for case in finding.cases[:_CASES]],
        }
        for finding in audit.findings
    ]
    return filled(
        Path(__file__).with_name("page.html"),
        audit=audit,
        sets=list(dict.fromkeys(audit.trained + audit.scored)),
        overlap=_overlap(audit),
        profiles=list(map(_profile, audit.collections)),
        findings=findings,
        overrides=overrides,
        numbers=_NUMBERS,
    )
