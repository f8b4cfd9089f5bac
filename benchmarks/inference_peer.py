"""vLLM by itself. For each line of input, a JSON list of prompts, it prints the seconds and the outputs."""

import json
import sys
import time

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, max_tokens, mode = sys.argv[1:]
    engine = LLM(
        model,
        dtype="float32",
        max_model_len=512,
        kv_cache_memory_bytes=2 << 30,
        generation_config="vllm",
        enforce_eager=mode == "eager",
    )
    settings = SamplingParams(temperature=0, max_tokens=int(max_tokens))
    for line in sys.stdin:
        engine.reset_prefix_cache()  # Else a repeat would skip the prompts.
        start = time.perf_counter()
        outputs = [
            each.outputs[0].text for each in engine.generate(json.loads(line), settings, use_tqdm=False)
        ]
        print("result", json.dumps([time.perf_counter() - start, outputs]), flush=True)
