"""Real weights that see: from a chat's data URLs to the same greedy tokens as transformers'."""

import pytest
import torch
import transformers

from jaxllm import LLM, SamplingParams
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.pictures import open_picture
from tests.support.smolvlm import CIRCLE, MODEL, ONE_TILE, QUESTIONS, SQUARE, asking

pytestmark = pytest.mark.slow

# A tile takes seconds, and a picture has up to 17 unless it is kept whole.
CASES = [(question, [file], word, ONE_TILE) for question, file, word in QUESTIONS[2:]]
if IS_EXHAUSTIVE:
    CASES += [(question, [file], word, ONE_TILE) for question, file, word in QUESTIONS[1:2]]
    CASES += [("Describe this image.", [CIRCLE], "red", ONE_TILE)]
    CASES += [(question, [file], word, {}) for question, file, word in QUESTIONS[2:]]
    CASES += [("Describe both images.", [CIRCLE, SQUARE], "", {"size": {"longest_edge": 1024}})]
MAX_TOKENS = 24 if IS_EXHAUSTIVE else 8


@pytest.mark.timeout(3600 if IS_EXHAUSTIVE else 600)
def test_greedy_tokens_equal_transformers():
    sizes = {"max_model_len": 2048, "max_num_seqs": 1, "max_num_batched_tokens": 48}
    params, outputs = SamplingParams(temperature=0, max_tokens=MAX_TOKENS), []
    with LLM(MODEL, dtype="float32", step_timeout=0, use_tqdm_on_load=False, **sizes) as llm:
        for question, files, _, options in CASES:
            outputs += llm.chat(
                asking(question, *files), params, False, mm_processor_kwargs=options
            )

    reference = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    for (question, files, word, options), output in zip(CASES, outputs, strict=True):
        parts = [*({"type": "image"} for _ in files), {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True
        )
        images = [list(map(open_picture, files))]
        inputs = processor(text=[text], images=images, return_tensors="pt", **options)
        [expected] = reference.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        [sample] = output.outputs
        print(len(output.prompt_token_ids), repr(sample.text))
        assert output.prompt_token_ids + sample.token_ids == expected.tolist()
        assert word in sample.text.lower()
