import resource

import pytest

from mixtune.errors import JobFailed, UserError
from mixtune.inference import continuing, entries, job
from mixtune.inference.ledger import Entry, Ledger
from mixtune.inference.targets.local import target as local

PAGE = 4096


@pytest.fixture
def echo(monkeypatch):
    """A target whose output is its prompt."""

    def answer(work):
        for chats in work.ledger.pending(3):
            work.ledger.save({position: {"output": chat[-1]["content"]} for position, chat in chats.items()})

    monkeypatch.setattr(local, "run", answer)


@pytest.fixture
def texts(scoring):
    texts = [f"{index} " + "word " * 1200 * (index % 3 == 0) for index in range(12)]
    scoring.write([{"key": index, "text": text, "label": 0} for index, text in enumerate(texts)])
    return texts


def test_any_zeroed_page_is_named_and_removing_the_ledger_goes_on(scoring, echo, texts):
    scoring()
    path = job.ledger_file(scoring.folder, "predictions")
    whole = path.read_bytes()
    zeroed = [whole[:start] + bytes(PAGE) + whole[start + PAGE :] for start in range(0, len(whole), PAGE)]
    for content in [*zeroed, whole[: len(whole) // 2], b"not a database" * 400]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"{path} is damaged.*remove it"):
            scoring()
    path.unlink()
    scoring()
    assert scoring.outputs() == texts


@pytest.mark.parametrize("share", [0.3, 0.8], ids=["while it is filled", "while results are saved"])
def test_a_ledger_at_the_file_size_limit_is_named_and_continues(scoring, echo, texts, share):
    scoring(name="sized")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = int(job.ledger_file(scoring.folder, "sized").stat().st_size * share)
    with pytest.raises(JobFailed, match=r"cannot write .*/predictions\.sqlite.*ulimit -f"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            scoring()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert continuing.has_work_to_protect(job.ledger_file(scoring.folder, "predictions")) == (share > 0.5)
    scoring()
    assert scoring.outputs() == texts


def test_long_prompts_come_a_few_at_a_time():
    with Ledger("") as ledger:
        ledger.fill(Entry(index, "here", "x" * 3_000_000, None) for index in range(5))
        assert [list(chats) for chats in ledger.pending(4096)] == [[0, 1, 2], [3, 4]]


def test_an_empty_prompt_that_an_earlier_release_still_owes_is_not_run(scoring, echo, monkeypatch):
    scoring.records[5]["text"] = ""
    scoring.write(scoring.records)
    with monkeypatch.context() as earlier, pytest.raises(JobFailed, match="11 of 12 records got no result"):
        earlier.setattr(entries, "is_empty", lambda prompt: False)
        earlier.setattr(local, "run", lambda work: work.ledger.save({0: {"output": "first"}}))
        scoring()
    assert scoring(max_errors=1)["predictions/errors"] == 1
    assert scoring.outputs()[0] == "first" and "empty prompt" in scoring.lines()[5]["error"]
