"""Puts off Python's full garbage collections while steps run.

One takes 0.1 to 0.4 s, most of it in JAX's caches of traces. Emptying those would make a trainer
in the same process compile again, and `gc.freeze` would keep its garbage for ever.
"""

import gc
import threading

# A full collection then comes after two million new objects, so that a busy engine still has some.
_YOUNG_OBJECTS, _MIDDLE_COLLECTIONS = 10_000, 20

_lock = threading.RLock()  # a collection can close an engine, on any thread
_holders: set[object] = set()
_users_thresholds = _own_thresholds = gc.get_threshold()


class FewerCollections:
    """Raises the collector's thresholds while any instance is on, or is inside a `with` block."""

    def switch(self, is_on: bool) -> None:
        global _users_thresholds, _own_thresholds
        if is_on == (self in _holders):
            return
        with _lock:
            (_holders.add if is_on else _holders.discard)(self)
            if is_on and len(_holders) == 1:
                young, middle, old = _users_thresholds = gc.get_threshold()
                old = max(old, gc.get_count()[2] + _MIDDLE_COLLECTIONS)
                gc.set_threshold(young and max(young, _YOUNG_OBJECTS), middle, old)  # 0 is off
                _own_thresholds = gc.get_threshold()
            elif not _holders and gc.get_threshold() == _own_thresholds:
                gc.set_threshold(*_users_thresholds)

    def __enter__(self) -> None:
        self.switch(True)

    def __exit__(self, *exception: object) -> None:
        self.switch(False)
