"""Writes a GGUF model again in a smaller type."""

import re
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from math import prod

from ggplug.convert.quantize import Overrides, plan, quantize
from ggplug.errors import InputError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.importance import Importance, read_importance
from ggplug.graph import DType
from ggplug.models import respelled
from ggplug.models.mixes import MIXES
from ggplug.terminal import note, print_columns


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN.gguf", help="a model in F32, F16 or BF16, or any shard of one")
    add("out", metavar="OUT.gguf", help="the file to write")
    add("type", metavar="TYPE", help=", ".join(MIXES))
    add("last_threads", metavar="THREADS", type=int, nargs="?", help="the same as -t")
    add("-t", "--threads", type=int, metavar="N", help="threads (default: all cores)")
    add("--imatrix", metavar="FILE", help="an importance matrix, in either of llama.cpp's formats")
    names = parser.add_mutually_exclusive_group().add_argument
    for flag, effect in (("--include-weights", "only"), ("--exclude-weights", "except")):
        text = f"use the importance matrix {effect} for tensors with this in their name; may repeat"
        names(flag, action="append", default=[], metavar="NAME", help=text)
    add("--pure", action="store_true", help="give every matrix the same type")
    add("--output-tensor-type", metavar="T", help="the type of the output matrix")
    add("--token-embedding-type", metavar="T", help="the type of the embeddings")
    add(
        "--tensor-type",
        action="append",
        default=[],
        metavar="REGEX=T",
        help="the type of the matrices that match; may repeat, and the first match counts",
    )
    add("--leave-output-tensor", action="store_true", help="copy output.weight as it is")
    add("--allow-requantize", action="store_true", help="accept a model that is quantized already")
    add("--dry-run", action="store_true", help="list each tensor's type, and write nothing")


def main(args: Namespace) -> None:
    overrides = Overrides(
        pure=args.pure,
        allow_requantize=args.allow_requantize,
        leave_output_tensor=args.leave_output_tensor,
        output_tensor_type=_type(args.output_tensor_type),
        token_embedding_type=_type(args.token_embedding_type),
        tensor_types=[*map(_tensor_type, args.tensor_type)],
    )
    file, importance = read_gguf(args.source), _importance(args)
    if args.dry_run:
        jobs = plan(respelled(file), args.type, overrides, importance is not None)
        print_columns([[job.name, job.dtype.name, str(job.shape)] for job in jobs])
    else:
        jobs = quantize(
            file,
            args.out,
            args.type,
            importance=importance,
            overrides=overrides,
            threads=args.last_threads if args.threads is None else args.threads,
            progress=True,
        )
    before = sum(weight.nbytes for weight in file.weights.values())
    after = sum(job.dtype.nbytes(prod(job.shape)) for job in jobs)
    bits = 8 * after / sum(prod(job.shape) for job in jobs)
    note(f"weights: {before / 1e6:,.1f} MB to {after / 1e6:,.1f} MB, {bits:.2f} bits each")


def _type(name: str | None) -> DType | None:
    return None if name is None else DType.parse(name)


def _tensor_type(text: str) -> tuple[re.Pattern[str], DType]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise InputError(f"--tensor-type takes REGEX=TYPE, such as attn_v=q8_0, not {text!r}")
    try:
        return re.compile(pattern, re.IGNORECASE), DType.parse(name)
    except re.error as error:
        raise InputError(f"--tensor-type: {pattern!r} is not a valid pattern: {error}") from None


def _importance(args: Namespace) -> Importance | None:
    names = args.include_weights or args.exclude_weights
    if args.imatrix is None:
        if names:
            raise InputError("--include-weights and --exclude-weights need --imatrix")
        return None
    whole = read_importance(args.imatrix)
    sums = {
        tensor: weight
        for tensor, weight in whole.sums.items()
        if any(name in tensor for name in names) == bool(args.include_weights)
    }
    if not sums:
        raise InputError(f"nothing is left of {whole.path} with {', '.join(names)}")
    return replace(whole, sums=sums)
