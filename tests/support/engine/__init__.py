"""The one place where tests reach into an engine, so that a change of its inside edits one folder.

Each function takes an `LLM`, an `AsyncLLM`, or the handle that a served model has. Tests import
them all from here. Scripts in subprocesses do too, so nothing here may import torch.
"""

# ruff: noqa: F403

from tests.support.engine.cache import *
from tests.support.engine.drafts import *
from tests.support.engine.media import *
from tests.support.engine.parts import *
from tests.support.engine.programs import *
from tests.support.engine.replicas import *
from tests.support.engine.requests import *
from tests.support.engine.start_up import *
from tests.support.engine.steps import *
from tests.support.engine.weights import *
