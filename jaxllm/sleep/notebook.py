"""Lets a notebook cell that starts an engine be run again.

In `llm = LLM(...)`, the old engine still holds the device while the new one starts.
"""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from jaxllm._reporting import logger
from jaxllm.engine.handle import EngineHandle
from jaxllm.errors import JaxLLMError

_made_in: WeakKeyDictionary[EngineHandle, tuple[str, int]] = WeakKeyDictionary()


def note_cell(engine: EngineHandle) -> None:
    if run := _current_run():
        _made_in[engine] = run


def make_way() -> None:
    """Sleep, unlike closing, loses nothing if the user has kept the old engine on purpose."""
    if not (run := _current_run()):
        return
    for engine, (cell, count) in list(_made_in.items()):
        if cell == run[0] and count != run[1]:
            del _made_in[engine]
            try:
                if engine.step_aside().result():
                    logger.info("the engine from this cell's last run was put to sleep")
            except JaxLLMError:  # it is closed, or cannot sleep
                continue


def _current_run() -> tuple[str, int] | None:
    """The running cell's identity, and a number for this run of it."""
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    result = getattr(getattr(shell, "displayhook", None), "exec_result", None)
    if result is None:
        return None
    return result.info.cell_id or result.info.raw_cell, shell.execution_count
