"""Tiny encoders and encoder-decoders, and a small mixture for each objective."""

import json
import random

from support import ROOT, write_jsonl

_WORDS = ["the", "work", "shall", "mean", "any", "form", "of", "this", "license", "under", "you", "may"]
_BERT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT |= {"max_position_embeddings": 66, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
_T5 |= {
    "decoder_start_token_id": 1,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 16,
}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
# By name: the model type, and its settings.
TINY_READERS = {
    "bert": ("bert", _BERT),
    "xlm-roberta": ("xlm-roberta", _BERT),
    "distilbert": (
        "distilbert",
        {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 64}
        | {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "deberta": (
        "deberta-v2",
        _BERT | {"pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
    "bart": ("bart", _BART | {"d_model": 32, "max_position_embeddings": 64, "dropout": 0.0, "init_std": 0.2}),
}
# Each turn ends with its end token, so that TRL and mixtune take the same tokens for a reply.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MODELS = {"dpo": "llama", "kto": "llama", "masked": "xlm-roberta", "seq2seq": "t5", "classify": "bert"}


def make_tiny_reader(folder, name):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

    kind, settings = TINY_READERS[name]
    specials = {"cls_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=384, special_tokens=list(specials.values()), initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([(ROOT / "LICENSE").read_text()], trainer)
    inner.post_processor = processors.TemplateProcessing(
        single="$A </s>" if kind == "t5" else "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, **specials)
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.2, **ids, **settings)
    torch.manual_seed(0)
    model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForMaskedLM).from_config(config)
    if name == "bart":
        model.final_logits_bias.normal_()
    if name == "flan":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def records(kind, count, seed=0):
    draw = random.Random(seed)

    def words(low, high):
        return " ".join(draw.choices(_WORDS, k=draw.randint(low, high)))

    def said(role, low, high):
        return [{"role": role, "content": words(low, high)}]

    def one(index):
        if kind == "dpo":
            sides = {"chosen": said("assistant", 1, 4), "rejected": said("assistant", 5, 7)}
            return {"prompt": said("user", 1, 6), **sides}
        if kind == "kto":
            return {
                "prompt": said("user", 1, 6),
                "completion": said("assistant", 1, 7),
                "label": index % 3 > 0,
            }
        if kind == "seq2seq":
            return {"prompt": words(1, 12), "completion": words(1, 6)}
        if kind == "masked":
            return {"text": words(2, 20)}
        classes = ["bad", "good"] if kind == "classify" else ["red", "green", "blue"]
        return {
            "text": f"{words(1, 14)} {classes[index % len(classes)]}",
            "label": classes[index % len(classes)],
        }

    return [one(index) for index in range(count)]


def write_sources(kind, folder, count=30):
    """Two sources. The second is a supervised one beside preferences, and a second task for a classifier."""
    other = {"dpo": "seq2seq", "kto": "seq2seq", "classify": "colours"}.get(kind, kind)
    return {
        name: {"path": str(write_jsonl(folder / f"{name}.jsonl", records(shape, count, seed))), "holdout": 6}
        for seed, (name, shape) in enumerate({"first": kind, "second": other}.items())
    }


def overrides(kind, folder, model):
    """For the `train` fixture."""
    return [
        f"objective.kind={kind}",
        f"mixture.sources={json.dumps(write_sources(kind, folder))}",
        f"model.name={model}",
    ]
