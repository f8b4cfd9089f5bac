"""Which records have a result and which are pending. On disk, so memory stays flat and results outlive us."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from mixtune import files
from mixtune.errors import JobFailed, UserError

FORMAT_VERSION = 1
NOT_RUN = "it was not run"
# The name of the note on work that is under way elsewhere, and that outlives this process.
PENDING = "pending"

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
_TO_DO = "not exists (select 1 from results where results.position = records.position)"
_SAVE = "insert or ignore into results values (?, ?, ?)"
# Prompts that are read, and so tokenized, together hold about this many characters at most.
_BATCH_CHARACTERS = 8_000_000
# SQLite's codes for a file that is sound, but cannot be written now.
_UNWRITABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_BUSY")


class Entry(NamedTuple):
    """An input record. With `error`, its prompt is never run."""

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
    def pending(self) -> int:
        return self.records - self.outputs - self.errors


class Ledger:
    """Records are known by position here and to targets; the user's ids only reach the predictions.

    A record that is to have several samples takes as many positions in a row, each with a result of its own.
    """

    def __init__(self, path: Path | str, shown: Path | None = None) -> None:
        """`shown` is the path that messages name, where `path` is a scratch file."""
        self.path = Path(path)
        self._name = shown or path or "a temporary file in TMPDIR"
        with self._explained():
            # Several workers write to it. The default journal, unlike WAL, also works on network disks.
            self._db = sqlite3.connect(path, timeout=600)
            if not self._db.execute("select 1 from sqlite_master").fetchone():
                first = f"insert into state values ('format_version', '{FORMAT_VERSION}');"
                self._db.executescript(f"begin; {_SCHEMA} {first} commit;")
        if not isinstance(version := self.get("format_version"), int):
            raise self._damaged("it has no format version")
        files.check_version({"format_version": version}, FORMAT_VERSION, path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def to_dict(self) -> dict[str, str]:
        """For a worker process, which opens it again."""
        return {"path": str(self.path)}

    def _damaged(self, reason: object) -> UserError:
        return UserError(
            f"{self._name} is damaged ({reason}). Restore it, or remove it to start this inference again."
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if not (getattr(error, "sqlite_errorname", None) or "").startswith(_UNWRITABLE):
                raise self._damaged(error) from None
            raise JobFailed(
                f"cannot write {self._name} ({error}). Its disk may be full, or the file may have reached "
                "the limit of `ulimit -f`. What it holds is kept: make room, and run the command again."
            ) from None

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(query, values).fetchall()

    def _write(self, query: str, rows: Iterable[Any]) -> None:
        with self._explained(), self._db:
            self._db.executemany(query, rows)

    def _load(self, text: Any) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError):
            raise self._damaged("a value is not JSON") from None

    def verify(self) -> None:
        """Read all of it, as damage to a page that no query needs could still hide records."""
        ((verdict,),) = self._rows("pragma integrity_check(1)")
        if verdict != "ok":
            raise self._damaged(verdict.splitlines()[-1])
        # SQLite does not check the bytes inside a value. JSON has no NUL of its own.
        for table, column in (("records", "prompt"), ("results", "value"), ("state", "value")):
            if self._rows(f"select 1 from {table} where instr(cast({column} as blob), x'00') limit 1"):
                raise self._damaged("part of it is zeroed")

    def get(self, name: str) -> Any:
        rows = self._rows("select value from state where name = ?", name)
        return self._load(rows[0][0]) if rows else None

    def job(self) -> dict[str, Any]:
        """What its outputs were made with."""
        job = self.get("job")
        if not (isinstance(job, dict) and job.keys() >= {"inference", "seed", "data", "model"}):
            raise self._damaged("it does not say which job it holds")
        return job

    def set(self, name: str, value: Any) -> None:
        self._write("replace into state values (?, ?)", [(name, json.dumps(value))])

    def names(self, start: str) -> list[str]:
        return [name for (name,) in self._rows("select name from state where instr(name, ?) = 1", start)]

    def forget(self, *starts: str) -> None:
        """Unset every name that starts so."""
        self._write("delete from state where instr(name, ?) = 1", [(start,) for start in starts])

    def fill(self, entries: Iterable[Entry], samples: int = 1) -> None:
        with self._explained(), self._db:
            for position, entry in enumerate(item for item in entries for _ in range(samples)):
                # 7 and "7" are one id to most programs that will read the predictions.
                key = json.dumps(str(entry.id)) + str(position % samples or "")
                prompt = None if entry.error else entry.prompt
                row = (position, key, *map(json.dumps, (entry.id, entry.place, prompt, entry.label)))
                try:
                    self._db.execute("insert into records values (?, ?, ?, ?, ?, ?, null, null)", row)
                except sqlite3.IntegrityError:
                    ((first,),) = self._rows("select place from records where key = ?", key)
                    raise UserError(
                        f"inference.data: {json.loads(first)} and {entry.place} share the id {entry.id!r}. "
                        "Make the ids unique, or unset inference.data.id to number the records."
                    ) from None
                if entry.error:
                    self._db.execute(_SAVE, (position, True, json.dumps({"error": entry.error})))

    def pending(
        self, size: int, part: int = 0, parts: int = 1, failed: bool | None = None
    ) -> Iterator[dict[int, Chat]]:
        """The prompts that have no result, by position, up to `size` at a time; of every `parts`, one.

        `failed` keeps only those that were, or were not, tried without a result."""
        tried = "" if failed is None else f"and failure is {'not' if failed else ''} null"
        query = (
            f"select position, prompt from records where position > ? and position % ? = ? and {_TO_DO} "
            f"{tried} order by position limit ?"
        )
        after = -1
        while chats := self._prompts(query, after, parts, part, size):
            after = max(chats)
            yield chats

    def sample_untried(self, size: int) -> dict[int, Chat]:
        """Pending prompts that were never tried, from all over the records."""
        chosen = f"select position from records where {_TO_DO} and failure is null order by random() limit ?"
        return self._prompts(f"select position, prompt from records where position in ({chosen})", size)

    def _prompts(self, query: str, *values: Any) -> dict[int, Chat]:
        chats, characters = {}, 0
        with self._explained(), contextlib.closing(self._db.execute(query, values)) as rows:
            for position, prompt in rows:
                chats[position] = self._load(prompt)
                if (characters := characters + len(prompt)) > _BATCH_CHARACTERS:
                    break
        return chats

    def failed(self) -> frozenset[int]:
        """The pending positions that were tried."""
        rows = self._rows(f"select position from records where failure not null and {_TO_DO}")
        return frozenset(position for (position,) in rows)

    def errors(self) -> dict[int, Result]:
        rows = self._rows("select position, value from results where is_error")
        return {position: self._load(value) for position, value in rows}

    def save(self, results: Mapping[int, Result]) -> None:
        """The first result for a position stands."""
        self._write(_SAVE, [(at, "error" in result, json.dumps(result)) for at, result in results.items()])

    def note_failures(self, reasons: Mapping[int, str]) -> None:
        """Say why records got no result this time. They stay pending."""
        rows = [(json.dumps(reason), position) for position, reason in reasons.items()]
        self._write("update records set failure = ? where position = ?", rows)

    def note_truncated(self, tokens: Mapping[int, int]) -> None:
        self._write("update records set truncated = ?2 where position = ?1", tokens.items())

    def owe_again(self, reasons: Mapping[int, str]) -> None:
        """Make these records pending again, with their errors as the reasons."""
        self.note_failures(reasons)
        self._write("delete from results where is_error and position = ?", [(at,) for at in reasons])

    def forget_errors(self) -> None:
        """Make the records that ended in an error pending again, except those that never had a prompt."""
        prompt = "select prompt from records where records.position = results.position"
        self._write(f"delete from results where is_error and ({prompt}) != 'null'", [()])

    def counts(self) -> Counts:
        ((records,),) = self._rows("select count(*) from records")
        ((results, errors),) = self._rows("select count(*), total(is_error) from results")
        return Counts(records, results - int(errors), int(errors))

    def saved(self) -> int:
        """A counter that rises by one per result. Cheap enough to drive a progress bar."""
        return self._rows("select max(rowid) from results")[0][0] or 0

    def labels(self, limit: int) -> list[Any]:
        """Up to `limit` of the different labels."""
        query = "select distinct label from records where label != 'null' limit ?"
        return [self._load(label) for (label,) in self._rows(query, limit)]

    def label_counts(self) -> Iterator[tuple[Any, int]]:
        """Each different label, with its number of positions."""
        with self._explained():
            query = "select label, count(*) from records where label != 'null' group by label"
            yield from ((self._load(label), count) for label, count in self._db.execute(query))

    def longest_labels(self, limit: int) -> list[Any]:
        query = "select distinct label from records where label != 'null' order by length(label) desc limit ?"
        return [self._load(label) for (label,) in self._rows(query, limit)]

    def prompts(self) -> Iterator[Chat | None]:
        """Of every position, in order."""
        with self._explained():
            rows = self._db.execute("select prompt from records order by position")
            yield from (self._load(prompt) for (prompt,) in rows)

    def lines(self) -> Iterator[dict[str, Any]]:
        """Every position's prediction, in input order. A pending one says so as its error."""
        query = (
            "select id, label, truncated, failure, value from records left join results using (position) "
            "order by position"
        )
        with self._explained():
            for id_, label, truncated, failure, value in self._db.execute(query):
                line = {"id": self._load(id_), "output": None}
                if label != "null":
                    line["label"] = self._load(label)
                if value:
                    line |= self._load(value)
                else:
                    line |= {"error": self._load(failure) if failure else NOT_RUN, "owed": True}
                if truncated:
                    line["truncated"] = truncated
                yield line
