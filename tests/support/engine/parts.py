"""Finds an engine's parts, and reads what start-up settled."""


def handle_of(llm):
    """Its calls give futures, and do not wait for them."""
    return getattr(llm, "_engine", llm)


def _parts_of(llm):
    return handle_of(llm)._parts


def _idle_parts_of(llm):
    wait_until_idle(llm)
    return _parts_of(llm)


def capacity_of(llm):
    return handle_of(llm).info.capacity


def backend_of(llm):
    return _parts_of(llm).backend


def gpu_of(llm):
    return _parts_of(llm).gpu


def model_part_of(llm):
    """One device's part of the model, without values."""
    return _parts_of(llm).programs._model


def is_quantized(llm):
    return bool(_parts_of(llm).weights.loader.naming.fields)


def on_engine_thread(llm, function=lambda: None):
    """Runs it between two steps, and gives a future."""
    return handle_of(llm)._loop.call("a test's call", function)


def has_work(llm):
    return _parts_of(llm).engine.has_work


def is_draining(llm):
    """Whether a sleep or a pause is waiting for the requests to finish."""
    return bool(_parts_of(llm).engine.draining_for)


def wait_until_idle(llm):
    for _ in range(100_000):
        on_engine_thread(llm).result()
        if not has_work(llm) and _parts_of(llm).engine._in_flight is None:
            return
    raise AssertionError("the engine never became idle")
