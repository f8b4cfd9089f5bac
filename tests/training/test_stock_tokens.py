"""In every objective, the model is given what the stock tokenizer and the stock pipeline would give it."""

import io
import json
import random

import numpy as np
import pytest
import torch
import transformers
from data_support import pieces
from objective_runs import TINY_READERS, records
from support import ROOT, needed, read_jsonl, write_jsonl
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from mixtune.data.prepare import prepare
from mixtune.errors import UserError
from mixtune.inference.targets.local import target as local
from mixtune.mixing.batches import gather

WORDS = sorted(
    set((ROOT / "LICENSE").read_text().lower().split())
    & {each for each in (ROOT / "LICENSE").read_text().split() if each.isalpha()}
)


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    monkeypatch.setattr(local, "run_ranks", lambda target, payload, *_, **__: local.worker(payload))
    monkeypatch.setattr("mixtune.launch.local.preload", lambda _: None)


def source(tmp_path, data, **keys):
    keys = {"path": str(write_jsonl(tmp_path / "a.jsonl", data)), "holdout": 0, **keys}
    return f"mixture.sources={json.dumps({'a': keys})}"


def trained(run):
    """Each example's unsupervised and supervised ids, as the batches have them."""
    rows = prepare(run.read_config())["a"].train
    batch = gather([rows], np.zeros(len(rows)), np.arange(len(rows)))
    assert batch.ids.tolist() == rows.gather(np.arange(len(rows))).ids.tolist()
    return sorted(
        (
            [id for id, yes in zip(*piece, strict=True) if not yes],
            [id for id, yes in zip(*piece, strict=True) if yes],
        )
        for piece in pieces(rows)
    )


def save_translator(folder, kind, tokenizer):
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids |= {
        "decoder_start_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
        "forced_eos_token_id": None,
    }
    sizes = TINY_READERS["bart"][1] | {
        "attention_dropout": 0.0,
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ids, **sizes)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def marian(folder):
    """Its source model knows only letters, and its target model whole words."""
    sentencepiece, tokens = needed("sentencepiece"), ["</s>", "<unk>"]
    folder.mkdir()
    lines = [f"{each['prompt']} {each['completion']}" for each in records("seq2seq", 200)]
    for name, kind in {"source": "char", "target": "word"}.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=(model := io.BytesIO()),
            model_type=kind,
            vocab_size=40,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        (folder / f"{name}.spm").write_bytes(model.getvalue())
        loaded = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        tokens += map(loaded.id_to_piece, range(3, len(loaded)))
    (folder / "vocab.json").write_text(
        json.dumps({each: id for id, each in enumerate([*dict.fromkeys(tokens), "<pad>"])})
    )
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return save_translator(folder, "marian", transformers.MarianTokenizer(*files))


def nllb(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.NllbTokenizer(vocab={each: id for id, each in enumerate(tokens)})
    return save_translator(folder, "m2m_100", tokenizer)


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize(
    ("make", "languages"), [(marian, {}), (nllb, {"src_lang": "deu_Latn", "tgt_lang": "swe_Latn"})]
)
def test_targets_are_the_stock_tokenizers(train, tmp_path, make, languages):
    base, data = (
        make(tmp_path / "base"),
        [each | {"prompt": each["prompt"][:20]} for each in records("seq2seq", 10)],
    )
    keys = [
        f"model.name={base}",
        "objective.kind=seq2seq",
        source(tmp_path, data),
        f"model.tokenizer.args={languages}",
    ]
    scored = [
        f"inference.data.path={tmp_path / 'a.jsonl'}",
        "inference.max_new_tokens=5",
        "inference.baseline=false",
    ]
    run = train(*keys, *scored, "task=run")
    for tokenizer in (
        AutoTokenizer.from_pretrained(base, **languages),
        AutoTokenizer.from_pretrained(run.model),
    ):
        stock = [tokenizer(each["prompt"], text_target=each["completion"]) for each in data]
        assert trained(run) == sorted((each["input_ids"], each["labels"]) for each in stock)
    model = AutoModelForSeq2SeqLM.from_pretrained(run.model)
    written = [model.generate(torch.tensor([each["input_ids"]]), max_new_tokens=5)[0] for each in stock]
    outputs = [line["output"].strip() for line in read_jsonl(run.path / "predictions.jsonl")]
    assert outputs == [each.strip() for each in tokenizer.batch_decode(written, skip_special_tokens=True)]
    if languages:
        assert tokenizer.convert_ids_to_tokens(written[0])[1] == "swe_Latn"
        with pytest.raises(UserError, match="has no language 'swedish'"):
            train(*keys, "model.tokenizer.args.tgt_lang=swedish", name="wrong")


def test_a_long_article_is_cut_and_its_summary_is_not(train, tmp_path, tiny_models):
    data = [
        {"prompt": " ".join(WORDS[at:][:size]), "completion": " ".join(WORDS[at : at + 4])}
        for at, size in enumerate((3, 40, 200))
    ]
    run = train(f"model.name={tiny_models('t5')}", "objective.kind=seq2seq", source(tmp_path, data))
    tokenizer = AutoTokenizer.from_pretrained(tiny_models("t5"))
    replies = [tokenizer(text_target=each["completion"])["input_ids"] for each in data]
    prompts = [
        tokenizer.encode(each["prompt"], truncation=True, max_length=64 - len(reply))
        for each, reply in zip(data, replies, strict=True)
    ]
    assert trained(run) == sorted(zip(prompts, replies, strict=True))
    planned = run.plan()["sources"]["a"]
    assert (planned["truncated"], planned["supervised_tokens"]) == (2, sum(map(len, replies)))


@pytest.fixture
def bert(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={each: id for id, each in enumerate(tokens)}).save_pretrained(
        tmp_path / "bert"
    )
    config = AutoConfig.for_model(
        "bert", vocab_size=len(tokens), initializer_range=0.2, **TINY_READERS["bert"][1]
    )
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


@pytest.mark.parametrize("packing", ["true", "false"])
def test_a_pair_has_the_stock_token_types_and_truncation(train, tmp_path, bert, monkeypatch, packing):
    draw = random.Random(0)
    sizes = [(3, 4), (90, 5), (5, 90), (70, 71), (71, 70), (70, 70), (30, 31), (31, 31), (6, 2), (1, 1)]
    data = [
        {
            "a": " ".join(draw.choices(WORDS, k=a)),
            "b": " ".join(draw.choices(WORDS, k=b)),
            "label": "xy"[at % 2],
        }
        for at, (a, b) in enumerate(sizes)
    ]
    if packing == "false":
        monkeypatch.setattr("mixtune.objectives.encoder._WINDOWS", ("hidden_size",))
    short = write_jsonl(tmp_path / "short.jsonl", [data[0], *data[-2:]])
    keys = [
        source(
            tmp_path,
            data,
            text="{a} [SEP] {b}",
            holdout=None,
            eval_path=str(
                write_jsonl(
                    tmp_path / "held.jsonl",
                    [each | {"a": each["b"], "b": each["a"]} for each in data[:-1] if each["a"] != each["b"]],
                )
            ),
        )
    ]
    keys += [f"inference.data.path={short}", "inference.data.text='{a} [SEP] {b}'", "task=run"]
    run = train(f"model.name={bert}", "objective.kind=classify", *keys)
    stock = transformers.pipeline(
        "text-classification", run.model, top_k=None, truncation=True, max_length=64
    )

    def probabilities(record):
        return {
            each["label"]: each["score"]
            for each in stock([{"text": record["a"], "text_pair": record["b"]}])[0]
        }

    held = [-np.log(probabilities(each)[each["label"]]) for each in read_jsonl(tmp_path / "held.jsonl")]
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(np.mean(held), abs=1e-5)
    for line, record in zip(read_jsonl(run.path / "predictions.jsonl"), read_jsonl(short), strict=True):
        assert line["probabilities"] == pytest.approx(probabilities(record), abs=1e-5)


def test_unknown_tokens_are_counted(train, tmp_path, bert, capsys):
    texts = [f"{WORDS[at]} {{zzz}} {WORDS[at + 1]}" for at in range(9)]
    run = train(
        f"model.name={bert}",
        "objective.kind=masked",
        "task=plan",
        source(tmp_path, [{"text": each} for each in texts]),
    )
    tokenizer = AutoTokenizer.from_pretrained(bert)
    count = sum(tokenizer.encode(each).count(tokenizer.unk_token_id) for each in texts)
    assert run.plan()["sources"]["a"]["unknown_tokens"] == count == 27
    assert "27 of its 63 tokens are the unknown token" in capsys.readouterr().out


def test_an_added_token_is_read_back_as_it_was_typed(train, tmp_path):
    added = ["Malmö", "São Paulo", "£.", "日本語", "<city>"]
    text = "From " + " to ".join(added) + " café"
    keys = [source(tmp_path, [{"prompt": "Where?", "completion": text}]), "train.seq_len=128"]
    run = train(f"model.add_tokens={json.dumps(added)}", *keys)
    ((_, reply),) = trained(run)
    stock = AutoTokenizer.from_pretrained(run.model)
    assert set(stock.convert_tokens_to_ids(added)) <= set(reply) and stock.decode(reply[:-1]) == text
    assert Tokenizer.from_file(str(run.model / "tokenizer.json")).decode(reply) == text
    with pytest.raises(UserError, match="spells other bytes as 'é'"):
        train("model.add_tokens=[é]", *keys, name="clash")
