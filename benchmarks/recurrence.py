"""The recurrent kernels on a GPU: decode against the floor, scans against flash-linear-attention.

pip install fla-core; python benchmarks/recurrence.py
"""

import statistics
from functools import partial

import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from kernel_work import KEY_DIM, RECURRENCES, recurrence, token_inputs
from timing import seconds_of, start

DECODE_SEQS, SCAN_TOKENS, REPLAYS = 64, 8192, 80


def peer_seconds(model: str) -> float:
    groups, heads, value_dim, delta_rule = RECURRENCES[model]
    arrays = (np.array(x, np.float32)[None] for x in token_inputs(model, SCAN_TOKENS))
    q, k, v, log_decay, strength = (torch.from_numpy(x).cuda() for x in arrays)
    q, k, v, strength = (x.bfloat16() for x in (q, k, v, strength))
    if delta_rule:
        scan = partial(chunk_gated_delta_rule, q, k, v, g=log_decay, beta=strength)
    else:  # it has neither groups nor a strength, and is given both for free
        q, k = (x.repeat_interleave(heads // groups, dim=2) for x in (q, k))
        scan = partial(chunk_simple_gla, q, k, v * strength[..., None], g=log_decay)
    state = torch.zeros(1, heads, KEY_DIM, value_dim, device="cuda")
    run = partial(scan, scale=1.0, initial_state=state, output_final_state=True)
    run()  # compiles and tunes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()

    def replay() -> None:
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()

    return statistics.median([seconds_of(replay) for _ in range(6)][1:]) / REPLAYS


if __name__ == "__main__":
    backend, copy_rate = start()
    for model in RECURRENCES:
        work = recurrence(model, DECODE_SEQS, 1)
        print(f"{model}, {DECODE_SEQS} decodes: {work.describe(work.seconds(backend), copy_rate)}")
        ours, peer = recurrence(model, 1, SCAN_TOKENS).seconds(backend), peer_seconds(model)
        print(
            f"{model}, scan of {SCAN_TOKENS}: {ours * 1e6:.0f} us, peer {peer * 1e6:.0f} us, "
            f"{peer / ours:.2f} x its speed",
            flush=True,
        )
