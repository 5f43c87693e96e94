"""Answers the prompts of a data set with Ray Data, with one engine in each of several actors.

python examples/ray_data.py MODEL INPUT OUTPUT --engines 8

INPUT is JSON Lines with the fields `id`, an integer, and `prompt`. OUTPUT is a folder of Parquet
files. Ray Data reads, spreads and writes the rows, and repeats a batch whose actor has died.
"""

import argparse
from typing import Any

import numpy as np
import ray

from jaxllm import LLM, SamplingParams

Batch = dict[str, np.ndarray]


class Answerer:
    def __init__(self, model: str, max_tokens: int, **keywords: Any) -> None:
        self._llm, self._max_tokens = LLM(model, use_tqdm_on_load=False, **keywords), max_tokens

    def __call__(self, batch: Batch) -> dict[str, Any]:
        chats = [[{"role": "user", "content": str(prompt)}] for prompt in batch["prompt"]]
        # Engines with one seed draw the same numbers. A seed for each row keeps the rows apart,
        # and gives a row the same answer in whichever actor and attempt it runs.
        params = [SamplingParams(seed=int(id_), max_tokens=self._max_tokens) for id_ in batch["id"]]
        samples = [output.outputs[0] for output in self._llm.chat(chats, params, use_tqdm=False)]
        return batch | {
            "answer": [sample.text for sample in samples],
            "finish_reason": [sample.finish_reason for sample in samples],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "input", "output"):
        parser.add_argument(name)
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=1, help="of each engine; 0 runs on CPUs")
    parser.add_argument("--batch-size", type=int, default=1024, help="rows in one call of chat")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--max-model-len", type=int)
    arguments = parser.parse_args()

    rows = ray.data.read_json(arguments.input, lines=True, file_extensions=None)
    # An actor gets whole blocks, and one file may be a single block.
    rows = rows.repartition(target_num_rows_per_block=arguments.batch_size)
    answers = rows.map_batches(
        Answerer,
        fn_constructor_args=(arguments.model, arguments.max_tokens),
        fn_constructor_kwargs={
            "tensor_parallel_size": max(1, arguments.gpus),
            "max_model_len": arguments.max_model_len,
        },
        batch_size=arguments.batch_size,
        compute=ray.data.ActorPoolStrategy(size=arguments.engines),
        num_gpus=arguments.gpus,
    )
    answers.write_parquet(arguments.output)


if __name__ == "__main__":
    main()
