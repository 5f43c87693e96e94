"""SmolLM2, quantized by the formats' own tools: jaxllm's perplexity against that of transformers
on the same weights dequantized.

python -m benchmarks.quantized_perplexity [MODEL.gguf ...]
"""

import copy
import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from jaxllm import LLM, SamplingParams
from tests.support import quantizers
from tests.support.engine import with_fp8_activations
from tests.support.fp8_oracle import rounding_inputs

MODEL, NUM_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
QUANTIZERS = {
    "FP8, per channel": quantizers.compressed_fp8(strategy="channel"),
    "NVFP4": quantizers.compressed_nvfp4,
    "W4A16, groups of 32": quantizers.compressed_int(num_bits=4, strategy="group", group_size=32),
}


def compare(title, path, reference, token_ids, **keywords):
    with torch.no_grad():
        inputs = torch.tensor([token_ids])
        theirs = math.exp(reference(inputs, labels=inputs).loss)
    sizes = {"max_model_len": NUM_TOKENS + 1, "max_num_batched_tokens": 512}
    with LLM(path, use_tqdm_on_load=False, **sizes, **keywords) as llm:
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [scored] = llm.generate({"prompt_token_ids": token_ids}, scoring, use_tqdm=False)
        [answer] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    rows = zip(token_ids[1:], scored.prompt_logprobs[1:], strict=True)
    ours = math.exp(-sum(row[id_].logprob for id_, row in rows) / (len(token_ids) - 1))
    print(f"{title}: {ours:.4f} against {theirs:.4f}; {answer.outputs[0].text!r}", flush=True)


def load(*arguments, **keywords):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(*arguments, dtype=torch.float32, **keywords)


def widened(model):
    """The same function, padded with zeros to sizes that the FP8 matmul takes."""
    config = copy.deepcopy(model.config)
    config.update({"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4})
    shrink = model.config.hidden_size / config.hidden_size  # of a row's mean square
    config.rms_norm_eps *= shrink
    wide = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, target in wide.state_dict().items():
        source = model.state_dict()[name] * (shrink**0.5 if "norm" in name else 1)
        target.zero_()[tuple(map(slice, source.shape))] = source
    return wide


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    token_ids = tokenizer.encode(topics["compound"][:20_000])[:NUM_TOKENS]
    compare("unquantized", MODEL, load(MODEL), token_ids)
    for title, quantize in QUANTIZERS.items():
        with tempfile.TemporaryDirectory() as folder:
            quantizers.save_quantized(model := load(MODEL), Path(folder), quantize, quantize.config)
            tokenizer.save_pretrained(folder)
            compare(title, folder, model, token_ids)
        if title == "FP8, per channel":
            compare('quantization="fp8"', MODEL, model, token_ids, quantization="fp8")
    with tempfile.TemporaryDirectory() as folder:
        quantize, model = partial(quantizers.fp8_blocks, block=(128, 128)), widened(load(MODEL))
        scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        quantizers.save_quantized(model, Path(folder), quantize, scheme)
        tokenizer.save_pretrained(folder)
        compare("FP8, blocks", folder, model, token_ids)
        with with_fp8_activations(), rounding_inputs(model):
            compare("FP8, blocks and activations", folder, model, token_ids)
    for path in map(Path, sys.argv[1:]):
        compare(path.name, path, load(path.parent, gguf_file=path.name), token_ids)
