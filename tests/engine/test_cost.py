"""What a request costs the engine's thread, by counts and allocations."""

import json
import random
import threading
import tracemalloc
from unittest import mock

import pytest
import tokenizers

from jaxllm import SamplingParams
from jaxllm.engine.scheduling import sequence
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from jaxllm.text import detokenizer, stop_strings
from jaxllm.text.detokenizer import Detokenizer, decode_in_parts
from jaxllm.text.stop_strings import StopFinder, StopStrings
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.vocabulary.pre_tokenizers import LETTER_OF_BYTE
from tests.support.decoders import BYTE_FALLBACK, BYTE_LEVEL, SENTENCEPIECE
from tests.support.engine import handle_of, make_samples
from tests.support.helpers import generate, small_engine
from tests.support.pretend_device import KINDS, PAGE, Simulation
from tests.support.scripted import TOKENIZER, byte_ids


def spy(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with small_engine(tiny_folder) as llm:
        yield llm


def test_each_byte_takes_a_few_searches_whatever_the_stop_strings():
    stops = ["-" * 4095 + "x", *(f"-{i:04}{'x' * 4090}-" for i in range(1023))]
    finder, pieces = StopFinder(StopStrings(stops), False), ["-" * 64] * 70 + ["y"] * 70
    shown = ""
    with spy(stop_strings, "bisect_right") as search:
        for piece in pieces:
            search.reset_mock()
            shown += finder.push(piece)[0]
            assert search.call_count <= 2 * len(piece) + 65
    assert shown == "".join(pieces)


@pytest.mark.parametrize("num_spare", [0, 64])
def test_stop_strings_agree_with_trying_each_at_every_character(num_spare, monkeypatch):
    monkeypatch.setattr(stop_strings, "_SPARE_SEARCHES", num_spare)
    rng = random.Random(0)

    def word(low, high):
        return "".join(rng.choices("aaaé中丫😀", k=rng.randint(low, high)))

    for _ in range(2000):
        stops, num_ignored = [word(2, 7) for _ in range(6)] + ["a\ud800"], rng.randrange(4)
        finder, text, shown, matched = StopFinder(StopStrings(stops), False), "", "", None
        for count in range(12):
            piece, old = word(0, 4), len(text)
            text += piece
            released, matched = finder.push(piece, count >= num_ignored)
            shown += released
            ends = range(old + 1, len(text) + 1) if count >= num_ignored else ()
            found = [(end, -len(x), x) for end in ends for x in stops if text[:end].endswith(x)]
            if found:
                end, _, stop = min(found)
                assert (shown, matched) == (text[: end - len(stop)], stop)
                break
            assert matched is None
            held = max(n for x in stops for n in range(len(x)) if text.endswith(x[:n]))
            assert len(text) - len(shown) == held or not num_spare


def test_samples_and_prompts_share_what_their_request_has(llm):
    params = SamplingParams(n=500, stop=[f"{i:0200}" for i in range(200)], min_tokens=1)
    params.stop_token_ids, params.logit_bias = list(range(290)), dict.fromkeys(range(290), 1)
    prompt = {"prompt_token_ids": [1] * 500}
    requests = handle_of(llm).inputs.requests([prompt] * 2, [params] * 2, streams=False)
    assert requests[0].lookups is requests[1].lookups
    tracemalloc.start()
    samples = make_samples(llm, requests[0])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak / len(samples) < 1500  # the prompt alone is 2,000 bytes


def test_the_engines_thread_makes_no_object_for_a_logprob(llm):
    params = SamplingParams(logprobs=20, prompt_logprobs=20, max_tokens=3)
    with mock.patch("jaxllm.engine.requests.logprobs.Logprob") as made:
        made.side_effect = lambda *_: threading.current_thread().name
        [output] = generate(llm, "abcdef", params)
    rows = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    assert len(rows) == 9
    assert "jaxllm-engine" not in {name for row in rows for name in row.values()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_one_request", [False, True])
def test_waiting_behind_a_shared_prefix_costs_one_search_of_it(kind, is_one_request):
    simulation, prompt = Simulation(Capacity(300, 16, 16, PAGE, **KINDS[kind])), [1] * 257
    shared = SharedPrompt(prompt)
    samples = [simulation.add(shared if is_one_request else prompt, 258) for _ in range(40)]
    # Steps that are not full, so that the queue is looked at in each.
    simulation.scheduler.cache.chunk_end = lambda x, end: min(end, x.num_scheduled + PAGE)
    with (
        spy(simulation.scheduler.cache, "count_cached_pages") as search,
        spy(sequence.hashlib, "sha256") as digest,
    ):
        simulation.drain()
    assert all(sample.num_cached_tokens >= 256 - PAGE for sample in samples[1:])
    assert search.call_count <= 2 * len(samples)
    assert digest.call_count == 256 // PAGE * (1 if is_one_request else len(samples))


def test_page_keys_do_not_depend_on_where_the_prompt_ends():
    tokens = list(range(23))
    expected = Sequence(SharedPrompt(tokens), 30).page_keys(0, 5, 4)
    for cut in range(1, 23):
        split = Sequence(SharedPrompt(tokens[:cut]), 30, output_ids=tokens[cut:])
        for start, stop in ((0, 1), (3, 4), (1, 5), (2, 2)):
            assert split.page_keys(start, stop, 4) == expected[start:stop]
            assert split.tokens(start * 4, stop * 4) == tokens[start * 4 : stop * 4]


def test_tokens_that_all_end_inside_a_character_do_not_pile_up():
    first, *rest = map(LETTER_OF_BYTE.get, "中".encode())
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE({first: 0, "".join(rest) + first: 1}, []))
    oracle.decoder = tokenizers.decoders.ByteLevel()
    stream = Detokenizer(Tokenizer(json.loads(oracle.to_str()), {}), [], True)
    token_ids = [0] + [1] * 300
    text = "".join(map(stream.push, token_ids))
    assert len(stream._pending) <= 16
    assert text + stream.flush() == oracle.decode(token_ids) == "中" * 300 + "\ufffd"


def test_a_voided_run_of_bytes_does_not_pile_up():
    stream = Detokenizer(BYTE_FALLBACK, [257], True)
    text = "".join(map(stream.push, [0xFF] + [ord("a")] * 300))
    assert len(stream._pending) <= 16
    assert len(text + stream.flush()) == 301


@pytest.mark.parametrize("block", [1, 7, 50])
def test_decoding_in_parts_gives_what_one_decode_gives(block, monkeypatch):
    monkeypatch.setattr(detokenizer, "_BLOCK_TOKENS", block)
    rng = random.Random(block)
    for _ in range(100):
        letters = rng.choices(" aé中😀", k=60)
        runs = [rng.choice([byte_ids(x), [rng.randrange(300)]]) for x in letters]
        token_ids = [id_ for run in runs for id_ in run]
        expected = TOKENIZER.decode(token_ids, skip_special_tokens=False)
        assert "".join(decode_in_parts(BYTE_LEVEL, token_ids)) == expected
        runs = [rng.choice([x.encode(), [rng.randrange(256, 262)]]) for x in letters]
        token_ids = [257] + [id_ for run in runs for id_ in run]
        expected = SENTENCEPIECE.decode(token_ids, skip_special_tokens=False)
        assert "".join(decode_in_parts(BYTE_FALLBACK, token_ids)) == expected
