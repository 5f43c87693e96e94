"""Convert a Hugging Face model to an orbax checkpoint, or such a checkpoint back."""

import argparse

from jaxllm.cli.flags import add_flag
from jaxllm.files.export.convert import convert
from jaxllm.runtime.topology import start_jax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a hub id, a Hugging Face folder or a jaxllm checkpoint")
    parser.add_argument("target", help="the folder to write")
    add_flag(parser, "revision", str, "a branch, tag or commit on the hub")
    add_flag(parser, "overwrite", bool, "replace a jaxllm checkpoint at the target", default=False)


def run(arguments: argparse.Namespace) -> None:
    start_jax()
    print(convert(arguments.source, arguments.target, arguments.revision, arguments.overwrite))
