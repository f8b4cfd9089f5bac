"""`task=chat`, beside stock `generate`."""

import os
import pty
import select
import subprocess

import pytest
from support import Command, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.console import _plain
from mixtune.inference.conversation import _Stream

SHORT = "inference.max_new_tokens=8"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model, shared_store):
    command = Command(tmp_path_factory.mktemp("chat"), tiny_model, shared_store)
    write_jsonl(command.folder / "a.jsonl", [{"q": f"work {n}", "a": "the license"} for n in range(20)])
    source = "mixture.sources.data={path:a.jsonl,system:'Be brief.',prompt:'Q: {q}',response:'{a}',holdout:0}"
    settings = ["adapter=lora", "train.steps=30", "train.lr=2e-2", "train.batch_size=1", "tracking=none"]
    command("mixture=file", source, *settings, "hydra.run.dir=out")
    command.defaults = command.defaults[1:]
    return command


def piped(command, text, *arguments):
    with command.start(
        *arguments, "task=chat", SHORT, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        answers, notices = process.communicate(text, timeout=300)
    assert process.returncode == 0, notices
    return answers


def stock(folder, lines, system="Be brief."):
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    chat, answers = [{"role": "system", "content": system}], []
    for line in lines:
        chat.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        written = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True))
        chat.append({"role": "assistant", "content": answers[-1]})
    return answers


@pytest.mark.slow
def test_piped_lines_are_turns_in_the_trained_template(trained, tiny_model):
    ours, base = (stock(x, ["Q: work 3", "Q: {and} é"]) for x in (trained.folder / "out/model", tiny_model))
    before = sorted(trained.folder.rglob("out/**/*"))
    text = "\ufeffwork 3\r\n\n{and} é"
    for naming in (
        ["--from", "out"],
        ["model.name=out/adapter"],
        ["inference.model=out/checkpoints/step-000030"],
    ):
        assert piped(trained, text, *naming) == _plain("".join(f"{answer}\n" for answer in ours))
    both = "".join(f"model: {a}\nbase: {b}\n" for a, b in zip(ours, base, strict=True))
    assert ours != base and piped(trained, text, "hydra.run.dir=out", "chat.compare=true") == _plain(both)
    assert sorted(trained.folder.rglob("out/**/*")) == before


@pytest.mark.slow
def test_in_a_terminal_a_turn_that_is_too_long_is_forgotten(trained):
    ours, theirs = pty.openpty()
    arguments = trained.argv("--from", "out", "task=chat", SHORT, "inference.max_length=80")

    def until_prompt():
        text = b""
        while not text.endswith(b"\n> "):
            assert select.select([ours], [], [], 300)[0] and process.poll() is None, text
            text += os.read(ours, 4096).replace(b"\x1b[?2004h", b"")
        return text.decode()

    with subprocess.Popen(
        arguments, cwd=trained.folder, stdin=theirs, stdout=theirs, stderr=theirs
    ) as process:
        try:
            assert "as in training, chat.system='Be brief.'" in until_prompt()
            os.write(ours, b"z" * 90 + b"\n")
            assert "the model takes 80" in until_prompt()
            os.write(ours, b"work 3\n")
            assert _plain(stock(trained.folder / "out/model", ["Q: work 3"])[0]) in until_prompt()
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_nothing_is_shown_that_the_answer_will_not_have(capsys):
    stream, shown = _Stream(True, ["END"]), []
    for text in ("a", "a \ufffd", "a é", "a éE", "a éEx", "a éExEN", "a éExEND more"):
        stream.grow(text)
        shown.append(capsys.readouterr().out)
    stream.finish("a éEx")
    assert [*shown, capsys.readouterr().out] == ["a", "", " é", "", "Ex", "", "", ""]
