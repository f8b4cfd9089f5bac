"""What stock transformers makes of model folders. As a script, it answers for the version it finds."""

import json
import sys

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = [
    "Hello  world, it's 2024!\n\n\tcafé 日本語 😀",
    " a leading space",
    "<|im_start|>user\nx<|im_end|> y",
]
CHAT = [{"role": "user", "content": "Name a work under this license."}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]


@torch.no_grad()
def describe(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    options = {"add_generation_prompt": True, "return_dict": True}
    prompt = tokenizer.apply_chat_template(CHAT, return_tensors="pt", **options)
    ids = torch.arange(5, 45)[None]
    return {
        "ids": [tokenizer(text)["input_ids"] for text in TEXTS],
        "decoded": [
            tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) for text in TEXTS
        ],
        "chat": prompt["input_ids"].tolist(),
        "tools": tokenizer.apply_chat_template(CHAT, tools=TOOLS, **options)["input_ids"],
        "specials": sorted(tokenizer.all_special_ids),
        "odd weights": sorted([*report["missing_keys"], *report["unexpected_keys"]]),
        "answer": model.generate(**prompt, max_new_tokens=4, do_sample=False).tolist(),
        "loss": model(ids, labels=ids).loss.item(),
    }


if __name__ == "__main__":
    sys.modules["deepspeed"] = None  # Version 4 would spend seconds importing it.
    described = {folder: describe(folder) for folder in sys.argv[1:]}
    print(json.dumps({"version": transformers.__version__, **described}))
