"""Which records have a result and which are owed. On disk, so memory stays flat and results outlive us."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from mixtune import files
from mixtune.errors import UserError

FORMAT_VERSION = 1

Chat = list[dict[str, Any]] | str  # Messages, or text that is already rendered.
Result = dict[str, Any]  # {"output", ...} or {"error"}.

_SCHEMA = """
create table state (name text primary key, value text not null);
create table records (
    position integer primary key, key text not null unique, id text not null, place text not null,
    prompt text not null, label text not null, truncated integer, failure text
);
create table results (position integer not null unique, is_error integer not null, value text not null);
"""
_OWED = "not exists (select 1 from results where results.position = records.position)"


class Entry(NamedTuple):
    """An input record. With `error`, it has no prompt."""

    id: str | int
    place: str
    prompt: Chat | None
    label: Any
    error: str | None = None


class Counts(NamedTuple):
    records: int
    outputs: int
    errors: int

    @property
    def owed(self) -> int:
        return self.records - self.outputs - self.errors


class Ledger:
    """Records are known by position here and to targets; the user's ids only reach the predictions."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        # Several workers write to it. The default journal, unlike WAL, also works on network disks.
        self._db = sqlite3.connect(path, timeout=600)
        try:
            if not self._db.execute("select 1 from sqlite_master").fetchone():
                self._db.executescript(_SCHEMA)
                self.set("format_version", FORMAT_VERSION)
            files.check_version({"format_version": self.get("format_version")}, FORMAT_VERSION, path)
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path} cannot be used ({error}). Remove it to start again.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def get(self, name: str) -> Any:
        row = self._db.execute("select value from state where name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set(self, name: str, value: Any) -> None:
        with self._db:
            self._db.execute("replace into state values (?, ?)", (name, json.dumps(value)))

    def names(self, start: str) -> list[str]:
        return [
            name for (name,) in self._db.execute("select name from state where instr(name, ?) = 1", (start,))
        ]

    def forget(self, *starts: str) -> None:
        """Unset every name that starts so."""
        with self._db:
            self._db.executemany("delete from state where instr(name, ?) = 1", [(start,) for start in starts])

    def fill(self, entries: Iterable[Entry]) -> None:
        with self._db:
            for position, entry in enumerate(entries):
                # 7 and "7" are one id to most programs that will read the predictions.
                key = json.dumps(str(entry.id))
                row = (position, key, *map(json.dumps, (entry.id, entry.place, entry.prompt, entry.label)))
                try:
                    self._db.execute("insert into records values (?, ?, ?, ?, ?, ?, null, null)", row)
                except sqlite3.IntegrityError:
                    (first,) = self._db.execute("select place from records where key = ?", (key,)).fetchone()
                    raise UserError(
                        f"inference.data: {json.loads(first)} and {entry.place} share the id {entry.id!r}. "
                        "Make the ids unique, or unset inference.data.id to number the records."
                    ) from None
                if entry.error:
                    self._insert({position: {"error": entry.error}})

    def owed(self, size: int, part: int = 0, parts: int = 1) -> Iterator[dict[int, Chat]]:
        """The prompts that have no result, by position, `size` at a time; of every `parts`, one."""
        query = (
            f"select position, prompt from records where position > ? and position % ? = ? and {_OWED} "
            "order by position limit ?"
        )
        after = -1
        while rows := self._db.execute(query, (after, parts, part, size)).fetchall():
            after = rows[-1][0]
            yield {position: json.loads(prompt) for position, prompt in rows}

    def save(self, results: Mapping[int, Result]) -> None:
        """The first result for a position stands."""
        with self._db:
            self._insert(results)

    def _insert(self, results: Mapping[int, Result]) -> None:
        rows = [(position, "error" in result, json.dumps(result)) for position, result in results.items()]
        self._db.executemany("insert or ignore into results values (?, ?, ?)", rows)

    def note_failures(self, reasons: Mapping[int, str]) -> None:
        """Say why records got no result this time. They stay owed."""
        self._note("failure", {position: json.dumps(reason) for position, reason in reasons.items()})

    def note_truncated(self, tokens: Mapping[int, int]) -> None:
        self._note("truncated", tokens)

    def _note(self, column: str, values: Mapping[int, Any]) -> None:
        with self._db:
            self._db.executemany(f"update records set {column} = ?2 where position = ?1", values.items())

    def forget_errors(self) -> None:
        """Owe the records that ended in an error again, but for those that never had a prompt."""
        with self._db:
            self._db.execute(
                "delete from results where is_error and "
                "(select prompt from records where records.position = results.position) != 'null'"
            )

    def counts(self) -> Counts:
        (records,) = self._db.execute("select count(*) from records").fetchone()
        results, errors = self._db.execute("select count(*), total(is_error) from results").fetchone()
        return Counts(records, results - int(errors), int(errors))

    def saved(self) -> int:
        """A counter that rises by one per result. Cheap enough to drive a progress bar."""
        return self._db.execute("select max(rowid) from results").fetchone()[0] or 0

    def labels(self, limit: int) -> list[Any]:
        """Up to `limit` of the different labels."""
        query = "select distinct label from records where label != 'null' limit ?"
        return [json.loads(label) for (label,) in self._db.execute(query, (limit,))]

    def lines(self) -> Iterator[dict[str, Any]]:
        """Every record's prediction, in input order. An owed one says so as its error."""
        query = (
            "select id, label, truncated, failure, value from records left join results using (position) "
            "order by position"
        )
        for id_, label, truncated, failure, value in self._db.execute(query):
            line = {"id": json.loads(id_), "output": None}
            if label != "null":
                line["label"] = json.loads(label)
            if value:
                line |= json.loads(value)
            else:
                line |= {"error": json.loads(failure or '"it was not run"'), "owed": True}
            if truncated:
                line["truncated"] = truncated
            yield line
