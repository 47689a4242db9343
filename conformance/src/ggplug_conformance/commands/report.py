"""Merges JSON reports of `ggplug conformance` into one matrix.

Without --html or --markdown, prints it as Markdown.
"""

from argparse import ArgumentParser, Namespace

from ggplug_conformance.reports import files
from ggplug_conformance.reports.markdown import markdown_page
from ggplug_conformance.reports.results import read_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT.json")
    parser.add_argument("--html", metavar="FILE", help="write one web page")
    parser.add_argument("--markdown", metavar="FILE", help="write a coverage page")


def main(args: Namespace) -> None:
    paths = files.outputs(args, args.reports)
    reports = [read_report(path) for path in args.reports]
    files.write(paths, reports)
    if not paths:
        print(markdown_page(reports), end="")
