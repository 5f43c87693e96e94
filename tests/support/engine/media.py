"""Where an engine puts images and audio, and when it decodes and encodes them."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from jaxllm.engine.requests.media import items as media_items
from jaxllm.engine.scheduling.scheduler import Scheduler
from tests.support.engine.cache import scheduled_by, scheduler_of
from tests.support.engine.parts import capacity_of, handle_of
from tests.support.engine.steps import _recording_launches


def media_places(llm, prompt):
    """From the first to past the last row of each crop, and of each bidirectional span."""
    media = handle_of(llm).inputs.check_prompt(prompt).media
    return [(crop.start, crop.end) for crop in media.crops], media.whole_spans


@contextmanager
def cutting_chunks_at(llm, positions):
    """Prefills pause there as they do at anchors. Yields a list of where the chunks ended."""
    cache = scheduler_of(llm).cache
    chunk_end = cache.chunk_end

    def sooner(sequence, wanted):
        later = (x for x in positions if x > sequence.num_scheduled)
        return chunk_end(sequence, min([wanted, *later]))

    with (
        mock.patch.object(cache, "chunk_end", sooner),
        _recording_launches(llm, lambda plan, _: plan.chunks[0].end) as ends,
    ):
        yield ends


def with_media_blocks(llm, count):
    """A context in which the cache of encoder outputs has only so many blocks."""
    own = capacity_of(llm)
    return scheduled_by(
        llm, Scheduler(replace(own, media=replace(own.media, num_blocks=count)), True)
    )


def encoded_crops(llm):
    """Yields a list of how many crops each step encodes."""
    return _recording_launches(llm, lambda plan, _: len(plan.encoded))


@contextmanager
def decoded_images():
    """Yields a list that gets, for each image that is decoded, the thread that did it."""
    threads, decode = [], media_items.decode_image

    def recorded_decode(source):
        threads.append(threading.current_thread())
        return decode(source)

    with mock.patch.object(media_items, "decode_image", recorded_decode):
        yield threads
