"""An expert layer on a GPU, from chosen experts to their weighted sum, with uniform routing.

python benchmarks/experts.py
"""

from itertools import product

from kernel_work import EXPERTS, experts
from timing import start

if __name__ == "__main__":
    backend, copy_rate = start()
    for model, tokens in product(EXPERTS, (1, 64, 8192)):
        work = experts(model, tokens)
        figures = work.describe(work.seconds(backend), copy_rate)
        print(f"{model}, {tokens} tokens: {figures}", flush=True)
