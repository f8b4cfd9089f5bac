"""report.json and report.md."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from mixtune import files

FORMAT_VERSION = 1
_LAST_LINES = 40

Result = dict[str, Any]


def read_log(log: str, with_end: bool) -> dict[str, Any]:
    """The fast paths that mixtune said it took, and all its notices."""
    found: dict[str, Any] = {
        "fast_paths": re.findall(r"Training with backend=.*\n +(.*)", log),
        "notices": re.findall(r"notice: (.*)", log),
    }
    found = {name: list(dict.fromkeys(lines)) for name, lines in found.items()}
    return found | ({"log_end": log.splitlines()[-_LAST_LINES:]} if with_end else {})


def headline(facts: dict[str, Any]) -> str:
    gpus = Counter(f"{gpu['name']} ({gpu['memory_gb']:.0f} GB)" for gpu in facts["gpus"])
    devices = ", ".join(f"{count} x {name}" for name, count in gpus.items()) or "No GPU"
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    toy = " The models are toys, so speed and memory mean nothing." * (facts["size"] == "toy")
    return f"{devices}, {facts['cpus']} CPUs; {versions}.{toy}"


def tally(results: list[Result]) -> str:
    counts = Counter(result["status"] for result in results)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) + "."


def line(result: Result) -> str:
    reason = f": {result['reason']}" if "reason" in result else ""
    return f"{result['name']:<14}{result['seconds']:>5.0f} s  {result['status']}{reason}"


def write(folder: Path, facts: dict[str, Any], results: list[Result]) -> None:
    whole = {"format_version": FORMAT_VERSION, "machine": facts, "cases": results}
    files.write_text(folder / "report.json", json.dumps(whole, indent=1) + "\n")
    rows = [
        [each["name"], each["status"], each.get("seconds", ""), each.get("reason", "")] for each in results
    ]
    parts = [
        "# GPU check",
        headline(facts),
        tally(results),
        _table(["Case", "Result", "Seconds", "Why"], rows),
    ]
    parts += [part for result in results if "seconds" in result for part in _section(result)]
    files.write_text(folder / "report.md", "\n\n".join(parts) + "\n")


def _table(header: list[str], rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return " ".join(str(value).replace("|", "\\|").split())

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (header, ["---"] * len(header), *rows))


def _number(value: Any, form: str) -> str:
    return format(value, form) if isinstance(value, int | float) else value or ""


def _section(result: Result) -> list[str]:
    parts = [f"## {result['name']}: {result['status']}", result["summary"]]
    if comparisons := result.get("comparisons"):
        header = ["Error against fp32", "mixtune", "Stock in 16 bits", "Limit", f"If {result['fault']}"]
        columns = ("error", "stock", "limit", "fault")
        rows = [[each["name"], *(_number(each[name], ".2g") for name in columns)] for each in comparisons]
        parts.append(_table(header, rows))
    if speeds := result.get("speeds"):
        parts.append(_speeds(speeds))
    lines = [f"- Fast paths: {paths}" for paths in result["fast_paths"]]
    lines += [f"- Notice: {notice}" for notice in result["notices"]]
    parts += ["\n".join(lines)] * bool(lines)
    if result.get("log_end"):
        parts += [
            f"The end of logs/{result['name']}.log:",
            "\n".join(f"    {each}" for each in result["log_end"]),
        ]
    return parts


def _speeds(speeds: list[dict[str, Any]]) -> str:
    ours = next((each["tokens_per_second"] for each in speeds if each["contender"] == "mixtune"), None)
    rows = []
    for each in speeds:
        rate = each.get("tokens_per_second")
        figures = [_number(rate, ",.0f"), f"{ours / rate:.2f}x" if ours and rate else ""]
        figures += [_number(each.get(name), ".1f") for name in ("peak_memory_gb", "estimated_memory_gb")]
        rows.append([each["contender"], *figures, _number(each.get("estimate_error"), "+.0%"), each["note"]])
    header = ["", "Tokens a second per device", "mixtune is", "Peak GB", "Estimated GB", "Its error", "Note"]
    return _table(header, rows)
