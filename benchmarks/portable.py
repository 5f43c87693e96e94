"""The portable kernels on a GPU, beside Hopper's if it is one.

python benchmarks/portable.py
"""

from dataclasses import replace
from functools import partial

from kernel_work import attention, experts, matmul, recurrence
from timing import start

CASES = [
    partial(attention, 128, 1, 4096),
    partial(attention, 128, 1, 4096, fp8=True),
    partial(attention, 128, 1, 4096, dim=256),
    partial(attention, 1, 1, 100_000),
    *(partial(attention, 4, 4096, 4096, dim=dim) for dim in (128, 256, 512)),
    *(partial(experts, "Qwen3.6-35B-A3B", tokens) for tokens in (1, 64, 8192)),
    *(partial(experts, "gpt-oss-20b", tokens, "MXFP4") for tokens in (1, 64, 8192)),
    *(partial(matmul, form, 8) for form in ("FP8, blocks", "NVFP4", "W4A16", "Q4_K")),
    partial(matmul, "W4A16", 256),
    *(
        partial(recurrence, model, *sizes)
        for sizes in ((64, 1), (1, 8192))
        for model in ("Qwen3.6-27B", "Nemotron-3-Nano")
    ),
]

if __name__ == "__main__":
    chosen, copy_rate = start()
    for case in CASES:
        work, name = case(), f"{case.func.__name__}{case.args} {case.keywords or ''}"
        for backend in dict.fromkeys([chosen, replace(chosen, portable=True)]):
            figures = work.describe(work.seconds(backend), copy_rate)
            print(f"{name}, {backend}: {figures}", flush=True)
