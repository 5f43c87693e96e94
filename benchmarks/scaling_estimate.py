"""An estimate, not a measurement, of a decode step on several H100s. It needs no GPU.

python benchmarks/scaling_estimate.py
"""

from pathlib import Path

from jaxllm.cli.bench import step_bytes
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models.splitting import split_model

READ_RATE = 2.95e12  # bytes a second
FIXED_S_PER_LAYER = 25e-6  # small kernels, which do not shrink
# Bytes a second in each direction, and seconds for a collective however small.
LINKS = {"NVLink": (450e9, 10e-6), "PCIe 5": (50e9, 25e-6)}
CASES = [("llama-3.1-8b", 1, 128), ("llama-3.1-8b", 64, 1000), ("qwen3.6-27b", 1, 128)]


def step_seconds(shape: str, num_seqs: int, context: int, size: int, link: str) -> float:
    folder = Path(__file__).parents[1] / f"checkpoints/{shape}-shape"
    options = {"dtype": "bfloat16", "revision": None, "hf_overrides": None, "load_format": "dummy"}
    part = split_model(Checkpoint(folder, **options).model, size).model
    num_layers, (rate, latency) = len(part.model.layers), LINKS[link]
    alone = step_bytes(part, num_seqs, context) / READ_RATE + num_layers * FIXED_S_PER_LAYER
    if size == 1:
        return alone
    # In a ring, a device sends (size - 1) / size of an array to gather it, and twice that to sum.
    num_sums = 2 * num_layers + 1
    sent = num_seqs * (2 * num_sums * part.hidden_size * 2 + part.vocab_size * 4)
    return alone + (num_sums + 1) * latency + sent * (size - 1) / size / rate


if __name__ == "__main__":
    for case in CASES:
        for link in LINKS:
            times = (f"{step_seconds(*case, size, link) * 1e3:.1f} ms" for size in (1, 2, 4, 8))
            print(*case, link, *times, sep=" | ")
