"""Times an update of a quantized engine from bfloat16 arrays on the device, and reports its memory.

python -m benchmarks.quantizing_update checkpoints/qwen3-8b-shape [--layers N]
"""

import argparse
import json
import time
from pathlib import Path

import jax

from jaxllm import LLM, load_model


def memory_gib(name):
    return (jax.local_devices()[0].memory_stats() or {}).get(name, 0) / 2**30


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="without a quantization_config, it runs in FP8")
    parser.add_argument("--layers", type=int, help="so that both copies fit")
    arguments = parser.parse_args()
    config = json.loads((arguments.shape / "config.json").read_text())
    fields = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    options = {"dtype": "bfloat16", "load_format": "dummy", "use_tqdm_on_load": False}
    unquantized = fields | {"quantization_config": None}
    model = load_model(arguments.shape, hf_overrides=unquantized, **options)
    with LLM(
        arguments.shape,
        quantization=None if "quantization_config" in config else "fp8",
        hf_overrides=fields,
        kv_cache_memory_bytes=2**30,
        max_model_len=512,
        skip_tokenizer_init=True,
        **options,
    ) as llm:
        held, earlier_peak = memory_gib("bytes_in_use"), memory_gib("peak_bytes_in_use")
        for run in range(4):
            start = time.perf_counter()
            llm.update_weights(model)
            print(f"update {run}: {time.perf_counter() - start:.3f} s", flush=True)
        peak = memory_gib("peak_bytes_in_use")
        print(
            f"{held:.2f} GiB held; the peak was {earlier_peak:.2f} GiB, and is now {peak:.2f} GiB"
        )
