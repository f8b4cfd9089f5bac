"""GPU images leave libraries out. Local files need none of them, and the rest says what it needs."""

import subprocess
import sys

import forked
import pytest
from support import read_jsonl

LEFT_OUT = ["aiohttp", "chardet", "datasets", "fastokens", "loky", "mlflow", "openpyxl"]
# Where they are installed, this hides them. `make test-lowest` runs without most of them.
HIDING = f"""
import sys
for name in [each for each in sys.modules if each.partition(".")[0] in {LEFT_OUT}]:
    del sys.modules[name]
sys.modules.update(dict.fromkeys({LEFT_OUT}))
from mixtune.cli import main
main()
"""


@pytest.fixture
def bare(tmp_path, tiny_model):
    (tmp_path / "lines.txt").write_text("one two\nthree\n" * 8)
    (tmp_path / "old.txt").write_bytes("déjà vu, très peu\n".encode("cp1252") * 8)
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04")
    usual = [
        f"model.name={tiny_model}",
        "cache_dir=cache",
        "hydra.run.dir=run",
        "tracking=none",
        "mixture=file",
    ]
    usual += ["train.seq_len=32", "train.steps=1", "train.batch_size=1", "inference.max_new_tokens=1"]

    def run(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with forked.popen(
            [sys.executable, "-c", HIDING, *usual, *arguments], cwd=tmp_path, **pipes
        ) as process:
            return process.communicate(timeout=600)[0], process.returncode

    return run


def test_local_files_train_and_are_scored(bare, tmp_path):
    output, status = bare("mixture.sources.data.path=lines.txt", "inference.data.path=lines.txt")
    assert status == 0 and "fastokens is not installed" in output, output
    assert len(read_jsonl(tmp_path / "run/predictions.jsonl")) == 16


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("openpyxl", "mixture.sources.data.path=book.xlsx"),
        ("chardet", "mixture.sources.data.path=old.txt"),
        ("datasets", "mixture.sources.data.path=null mixture.sources.data.hub=."),
        ("loky", "mixture.sources.data.path=lines.txt tokenization=processes"),
        (
            "aiohttp",
            "mixture=none task=infer inference.data.path=lines.txt inference=server inference.url=http://127.0.0.1:1",
        ),
    ],
)
def test_what_needs_a_library_names_it(bare, package, arguments):
    output, status = bare(*arguments.split())
    assert status and f"pip install {package}" in output and "Traceback" not in output, output
