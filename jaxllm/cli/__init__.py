"""The `jaxllm` command, with a file for each of its subcommands."""

import argparse
import sys
from typing import Any

from jaxllm._version import __version__
from jaxllm.cli import bench, bench_sleep, chat, convert, doctor, serve
from jaxllm.cli.flags import join_dotted
from jaxllm.errors import JaxLLMError

_COMMANDS = {
    "chat": chat,
    "serve": serve,
    "convert": convert,
    "doctor": doctor,
    "bench": bench,
    "bench sleep": bench_sleep,
}
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Older Pythons complete a short flag despite `allow_abbrev`, so -c would mean -cc."""
        found = super()._get_option_tuples(option_string)
        return [match for match in found if option_string.startswith(match[1])]


def main(argv: list[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        arguments.run(arguments)
    except JaxLLMError as error:
        print(f"jaxllm: error: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, BrokenPipeError):
        return _INTERRUPTED
    return 0


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="jaxllm", description="LLM inference in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # Without abbreviations, a new flag can never change an old command line's meaning.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if " ".join(words[:2]) in _COMMANDS:
        words = [" ".join(words[:2]), *words[2:]]
    words = join_dotted(words)
    parser.set_defaults(words=words[1:])
    return parser.parse_args(words)
