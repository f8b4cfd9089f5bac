import pytest

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.data.prepare import prepare

BYTES = {"name": "none", "tokenizer": {"_target_": "data_support.Bytes"}}


@pytest.fixture
def configure(tmp_path):
    """A config with one source, `data`, and a byte tokenizer. Sections go in as keywords."""

    def make(source, **sections):
        source = {"holdout": None if "eval_path" in source or "eval_split" in source else 0, **source}
        source = {name: str(value) if name.endswith("path") else value for name, value in source.items()}
        values = {
            "model": BYTES,
            "cache_dir": str(tmp_path / "cache"),
            "mixture": {"sources": {"data": source}},
        }
        config = keys.build(Config, values | {"tokenization": {"kind": "threads"}} | sections)
        return config

    return make


@pytest.fixture
def prepared(configure):
    return lambda source, **sections: prepare(configure(source, **sections))["data"]
