"""The requests that an engine is running."""

from tests.support.engine.parts import _parts_of, handle_of


def stats_of(llm):
    """These go on counting."""
    return handle_of(llm).snapshot().stats


def generated_counts(llm):
    """How many tokens each unfinished sample has."""
    return [sample.num_generated for sample in _parts_of(llm).engine._completions.values()]


def live_request_ids(llm):
    """The oldest first."""
    return list(_parts_of(llm).engine._live_samples)


def abort_within_step(llm, request_id):
    """Only for the engine's own thread."""
    _parts_of(llm).engine.abort([request_id])


def preempt_within_step(llm):
    """Every running request starts again. Only for the engine's own thread."""
    engine = _parts_of(llm).engine
    engine.complete_step()
    engine.restart_requests()


def make_samples(llm, request):
    """As the engine does before it queues them."""
    return _parts_of(llm).engine._make_completions(request)


def stream_request(async_llm, request):
    """For a request with settings that only the server gives."""
    return async_llm._run(request, None)


def tracks_requests(async_llm):
    """Whether it still holds anything for `abort` to find a request by."""
    return bool(async_llm._ids_by_name or async_llm._is_aborted_early)
