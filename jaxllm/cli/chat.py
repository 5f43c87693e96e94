"""Chat with a model in the terminal."""

import argparse
import io
import os
import re
import shlex
import sys
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from jaxllm._base_llm import handle_of
from jaxllm.cli.flags import add_engine_flags, add_flag, engine_keywords
from jaxllm.errors import EngineError, InvalidArgumentError, JaxLLMError
from jaxllm.llm import LLM
from jaxllm.media.decoding.limits import DEFAULT_LIMITS
from jaxllm.sampling_params import SamplingParams

_HELP = (
    "Commands: /image FILE, /audio FILE, /sleep [1|2], /wake, /clear, /exit. "
    "Ctrl-C stops an answer, and Ctrl-D exits."
)
# A model's text must not be able to send escape sequences to the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BYTE_ORDER_MARK = "\ufeff"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, folder or GGUF file")
    add_flag(parser, "prompt", str, "answer this and exit; with --sleep-level, sleep and repeat it")
    for name, noun in {"image": "picture", "audio": "sound"}.items():
        text = f"a file or URL of a {noun} for the first message; it may repeat"
        add_flag(parser, name, str, text, action="append")
    add_flag(parser, "system_prompt", str, "a system message to start with")
    add_flag(parser, "temperature", float, "0 is greedy; the default is the model's")
    add_flag(parser, "max_tokens", int, "the most tokens in an answer")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    chosen = {"max_tokens": arguments.max_tokens}
    if arguments.temperature is not None:
        chosen["temperature"] = arguments.temperature
    SamplingParams(**chosen)  # refuses bad values before the model loads
    if arguments.prompt is None and sys.stdin is None:
        raise InvalidArgumentError("standard input is closed; give --prompt")
    if isinstance(sys.stdin, io.TextIOWrapper):  # the engine then refuses bad bytes in one line
        sys.stdin.reconfigure(errors="surrogateescape")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    given = {"image": arguments.image, "audio": arguments.audio}
    parts = [_media_part(kind, name) for kind, names in given.items() for name in names or ()]
    with LLM(arguments.model, **engine_keywords(arguments)) as llm:
        chosen["max_tokens"] = arguments.max_tokens or handle_of(llm).inputs.defaults.max_new_tokens
        chat = _Chat(
            llm, replace(llm.get_default_sampling_params(), **chosen), arguments.system_prompt
        )
        chat.attach(parts)
        if arguments.prompt is None:
            chat.converse()
            return
        first = chat.answer(arguments.prompt)
        if arguments.sleep_level:
            chat.sleep(arguments.sleep_level)
            chat.wake()
            chat.clear()
            chat.attach(parts)
            is_same = chat.answer(arguments.prompt) == first
            _note("The same answer." if is_same else "Another answer; try --temperature 0.")


class _Chat:
    def __init__(self, llm: LLM, params: SamplingParams, system_prompt: str | None) -> None:
        self._llm, self._params, self._system_prompt = llm, params, system_prompt
        self.clear()

    def clear(self) -> None:
        system = self._system_prompt
        self._history: list[Any] = [] if system is None else [{"role": "system", "content": system}]
        self._attached: list[dict[str, Any]] = []

    def attach(self, parts: list[dict[str, Any]]) -> None:
        """They go with the next message."""
        for part in parts:
            if obstacle := handle_of(self._llm).inputs.media.obstacle(part["type"]):
                raise InvalidArgumentError(obstacle)
        self._attached += parts

    def converse(self) -> None:
        is_terminal = sys.stdin.isatty()
        if is_terminal:
            with suppress(ImportError):
                import readline  # noqa: F401  # gives `input` line editing
            _note(_HELP)
        while True:
            try:
                line = input("> " if is_terminal else "").removeprefix(_BYTE_ORDER_MARK).strip()
            except EOFError:
                return
            except KeyboardInterrupt:
                if not is_terminal:
                    raise
                print()
                continue
            if line in ("/exit", "/quit"):
                return
            try:
                self._handle(line)
            except (KeyboardInterrupt, JaxLLMError) as error:
                if not is_terminal:  # a script should not carry on as if it had an answer
                    raise
                _note(f"jaxllm: error: {error}" if isinstance(error, JaxLLMError) else "Stopped.")

    def answer(self, prompt: str) -> str:
        parts, self._attached = self._attached, []  # so that a damaged file fails only once
        content = [*parts, {"type": "text", "text": prompt}] if parts else prompt
        messages, text = [*self._history, {"role": "user", "content": content}], ""
        with closing(self._llm.stream_chat(messages, self._params)) as stream:
            try:
                for output in stream:
                    delta = output.outputs[0]
                    text += delta.text
                    print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
            finally:
                print(flush=True)
        if delta.finish_reason == "error":
            raise EngineError(delta.stop_reason)
        if delta.finish_reason == "length" and self._params.max_tokens is None:
            _note("The context is full; /clear starts again.")
        self._history = [*messages, {"role": "assistant", "content": text}]
        return text

    def sleep(self, level: int | None) -> None:
        level = level or handle_of(self._llm).info.sleep_level
        _note(f"Asleep at level {level} after {self._llm.sleep(level).seconds:.2f} s.")

    def wake(self) -> None:
        _note(f"Awake after {self._llm.wake_up().seconds:.2f} s.")

    def _handle(self, line: str) -> None:
        match line.split():
            case []:
                pass
            case ["/sleep"]:
                self.sleep(None)
            case ["/sleep", "1" | "2" as level]:
                self.sleep(int(level))
            case ["/wake"]:
                self.wake()
            case ["/image" | "/audio" as command, _, *_]:
                self.attach([_media_part(command[1:], line.removeprefix(command).strip())])
            case ["/clear"]:
                self.clear()
            case [word, *_] if re.fullmatch(r"/[a-z]+", word):
                _note(_HELP)
            case _:
                if self._llm.is_sleeping():
                    self.wake()
                self.answer(line)


def _media_part(modality: str, name: str) -> dict[str, Any]:
    """A file that its own user names needs no flag. A URL does, as it would anywhere."""
    if re.match(r"(data|file|https?):", name):
        return {"type": modality, modality: name}
    with suppress(ValueError):  # a terminal quotes the path of a file that is dropped on it
        if not os.path.lexists(os.path.expanduser(name)):
            [name] = shlex.split(name)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(DEFAULT_LIMITS.max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidArgumentError(f"cannot read {name!r:.300}: {cause}") from None
    return {"type": modality, modality: data}


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
