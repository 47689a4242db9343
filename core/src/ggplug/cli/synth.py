"""Writes a model of a real model's shape with random weights, for benchmarks."""

from argparse import ArgumentParser, Namespace

from ggplug.tools.synth import SHAPES, TYPES, synth


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("shape", metavar="SHAPE", help=", ".join(SHAPES))
    add("out", metavar="OUT.gguf", help="the file to write")
    add("--type", required=True, help=", ".join(TYPES))
    add("-s", "--seed", type=int, default=0, metavar="N", help="of the weights (0)")


def main(args: Namespace) -> None:
    synth(args.shape, args.out, args.type, seed=args.seed, progress=True)
