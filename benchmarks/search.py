"""A mixture search over five real sources with a tiny model, against the three baselines.

Run it again with the same --work to continue. Further arguments go to mixtune as overrides.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import yaml
from harness import DATA

TRAIN = [
    "train.steps=200",
    "train.batch_size=8",
    "train.seq_len=256",
    "train.lr=5e-3",
    "train.precision=fp32",
]


def sources(data: Path) -> dict[str, dict[str, object]]:
    sentences = {"columns": ["sentence", "label"], "format": "tsv", "text": "{sentence}", "holdout": 200}
    return {
        "plays": {"path": str(data / "tiny_shakespeare.txt"), "split_on": "paragraph", "holdout": 150},
        "maths": {
            "path": str(data / "gsm8k_train.jsonl"),
            "prompt": "{question}",
            "response": "{answer}",
            "holdout": 60,
        },
        "dolly": {"path": str(data / "dolly_train.json"), "holdout": 80},
        "chat": {"path": str(data / "chat_messages.json"), "holdout": 40},
        "reviews": {"path": str(data / "amazon_cells_labelled.txt"), **sentences},
    }


def make_model(folder: Path, data: Path) -> None:
    """A Llama of 197,000 parameters, with 1,024 tokens learnt from files that no source uses."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    texts = (data / "imdb_labelled.txt").read_text("cp1252").splitlines()
    texts += [" ".join(json.loads(line).values()) for line in (data / "gsm8k_test.jsonl").open()][:200]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": 0}
    LlamaConfig(vocab_size=1024, tie_word_embeddings=True, **sizes, **ends).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--work", type=Path, default=Path("outputs/search_benchmark"))
    arguments, overrides = parser.parse_known_args()
    work, data = arguments.work.resolve(), arguments.data.resolve()
    if not (work / "tiny/config.json").exists():
        make_model(work / "tiny", data)
    (work / "conf/mixture").mkdir(parents=True, exist_ok=True)
    (work / "conf/mixture/five.yaml").write_text(yaml.safe_dump({"sources": sources(data)}, sort_keys=False))
    os.chdir(work)
    setup = [
        "--config-dir",
        "conf",
        "mixture=five",
        "model.name=tiny",
        "model.init=random",
        "cache_dir=cache",
    ]
    command = [
        "-m",
        "mixtune",
        *setup,
        *TRAIN,
        "task=search",
        "search.trials=20",
        "hydra.run.dir=search",
        *overrides,
    ]
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main()
