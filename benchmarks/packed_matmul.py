"""A quantized 4096 x 28672 matmul on a GPU, against bfloat16.

python benchmarks/packed_matmul.py
"""

from itertools import product

from kernel_work import FORMS, matmul
from timing import start

if __name__ == "__main__":
    (backend, copy_rate), baseline = start(), {}
    for form, tokens in product((None, *FORMS), (8, 4096)):
        work = matmul(form, tokens)
        seconds = work.seconds(backend)
        print(
            f"{form or 'bfloat16'}, {tokens} tokens: {work.describe(seconds, copy_rate)}, "
            f"{baseline.setdefault(tokens, seconds) / seconds:.2f} x bfloat16",
            flush=True,
        )
