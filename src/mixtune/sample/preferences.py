"""The sample's tickets as preference pairs."""

from typing import Any

_TEAMS = ("billing", "delivery", "account")


def with_wrong_team(record: dict[str, Any]) -> dict[str, str]:
    others = [team for team in _TEAMS if team != record["team"]]
    return {"wrong_team": others[len(record["ticket"]) % 2]}
