"""JSON reports, and the pages that are made of them."""

import json
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from ggplug.cli import main
from ggplug_conformance.reports.html import html_page
from ggplug_conformance.reports.markdown import markdown_page
from ggplug_conformance.reports.matrix import merge
from ggplug_conformance.reports.results import Outcome, Report, Result, Subject, read_report

DOCS = Path(__file__).parents[2] / "docs"
MARKUP = '"><script>document.title="run"</script><img src=x> | [a](b) *c*'


def report(hardware, *results):
    return Report(Subject("gpu:0", hardware, "gpu 1.0"), "0.1.0", "2026-01-02", "quick", 0, results)


SOUND = report(
    "Card A",
    Result("matmul/q4_k/a", Outcome.PASSED, precision="int8", error=0.3),
    Result("matmul/q4_k/b", Outcome.PASSED, precision="int8", error=0.0),
    Result("matmul/f16/a", Outcome.UNSUPPORTED, "it has no F16 weights"),
)
UNRULY = Report(
    Subject(MARKUP, MARKUP, MARKUP, MARKUP, MARKUP, MARKUP),
    *(MARKUP, MARKUP, MARKUP, 0),
    (Result(f"add/{MARKUP}", Outcome.WRONG, f"{MARKUP}\n\x1b", MARKUP, MARKUP),),
)


def test_json_holds_the_whole_report_and_may_gain_keys(tmp_path):
    for original in (SOUND, UNRULY):
        data = json.loads(original.to_json())
        data["new"] = data["results"][0]["new"] = 1
        (tmp_path / "r.json").write_text(json.dumps(data), encoding="utf-16")
        assert read_report(tmp_path / "r.json") == original


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[1]", "not a usable report"),
        ('{"name": "package"}', "it lacks 'format'"),
        (SOUND.to_json().replace('"version": 1', '"version": 2'), "it has version 2"),
        (SOUND.to_json().replace('"passed"', '"fine"'), "'fine' is not a valid Outcome"),
        (SOUND.to_json().replace("0.3", '"low"'), "its error is 'low'"),
        (SOUND.to_json().replace('"Card A"', "4"), "its hardware is 4"),
    ],
    ids=range(7),
)
def test_a_bad_report_is_named(tmp_path, capsys, text, cause):
    (tmp_path / "r.json").write_text(text)
    assert main(["conformance-report", str(tmp_path / "r.json")]) == 1
    assert cause in capsys.readouterr().err


def test_a_page_never_replaces_its_report(tmp_path):
    path = tmp_path / "r.json"
    path.write_text(SOUND.to_json())
    assert main(["conformance-report", str(path), "--html", str(path)]) == 1
    assert read_report(path) == SOUND


def test_one_device_gets_one_column_with_its_worst_outcomes():
    unlucky = replace(SOUND, seed=1, results=(Result("matmul/q4_k/b", Outcome.WRONG),))
    other = report("Card B", Result("add/f32/a", Outcome.PASSED))
    for reports in ([SOUND, other, unlucky], [unlucky, other, SOUND]):
        rows, (first, second) = merge(reports)
        assert rows == [("add", "f32"), ("matmul", "q4_k"), ("matmul", "f16")]
        assert [it.label for it in first.cells.values()] == ["✗ 1/2", "○ 0/1"]
        assert second.subject.hardware == "Card B"
    assert "| add | f32 | not run | ✓ 1/1 |" in markdown_page(reports)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_plugins_words_stay_text():
    from markdown_it import MarkdownIt

    rendered = MarkdownIt().enable("table").render(markdown_page([SOUND, UNRULY]))
    for page in (Page(html_page([SOUND, UNRULY])), Page(rendered)):
        assert not page.tags & {"script", "img", "a", "em", "link"}
        assert page.text.count(MARKUP) >= 10
        assert "\x1b" not in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_shows_the_failure_and_runs_nothing(tmp_path):
    (tmp_path / "r.html").write_text(html_page([SOUND, UNRULY]), encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", (tmp_path / "r.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>ggplug conformance</title>" in dom
    assert '<td class="failed"><details><summary>✗ 0/1' in dom
    assert not Page(dom).tags & {"script", "img"}


def test_the_coverage_page_is_that_of_its_reports(tmp_path):
    reports = sorted(map(str, (DOCS / "coverage").glob("*.json")))
    main(["conformance-report", *reports, "--markdown", str(tmp_path / "coverage.md")])
    assert (tmp_path / "coverage.md").read_bytes() == (DOCS / "coverage.md").read_bytes()


def test_failures_come_before_the_table_and_the_verdict_says_what_runs():
    wrong = Result("add/f32/a", Outcome.WRONG, "it is off by one", "ggplug conformance -k add")
    page = html_page([replace(SOUND, results=(*SOUND.results, wrong), reach="Add rope")])
    assert page.index("it is off by one") < page.index("Add rope") < page.index("matmul")
