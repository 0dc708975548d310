import ast
import io
import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console
from support import reports

from xcompat.cli.matrix import print_probe
from xcompat.ops import cases_for
from xcompat.policy.decide import decide
from xcompat.probing.results import CheckFinding, Report
from xcompat.records import from_json, to_json
from xcompat.reporting.blocks import Code, Items, Words, plain_table
from xcompat.reporting.markdown import to_markdown
from xcompat.reporting.sources import SIZE_LIMIT

MARKUP = '<img src=x> | **b** [a](b) ``` </pre></code> """ \x1b[2J\nraise SystemExit # coding: rot13 \ud800'
OUR_TAGS = {
    "html",
    "head",
    "meta",
    "title",
    "style",
    "body",
    "main",
    "div",
    "h1",
    "h2",
    "h3",
    "p",
    "ul",
    "li",
} | {*("table", "thead", "tbody", "tr", "th", "td", "pre", "code", "details", "summary", "strong")}


class Page(HTMLParser):
    def __init__(self, text, markdown=False):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(MarkdownIt().enable(["table", "strikethrough"]).render(text) if markdown else text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def crash_in(body):
    return next(result for result in body["results"] if result.get("stderr"))


@pytest.mark.parametrize("options", [[], ["--html"]])
def test_a_report_has_the_stack_the_faults_the_decisions_and_the_timings(report, broken, options):
    done = report(broken, *options)
    text = Page(done.out, markdown=not options).text
    assert done.code == 0
    timing = f"{broken['results'][0]['seconds'] * 1000:.3f}"
    for part in (
        "NVIDIA H200",
        "9.19.0",
        "CRASH",
        "descriptor type: 12",
        "It now uses",
        "F.conv_transpose2d(",
        timing,
    ):
        assert part in text


def test_a_healthy_report_has_no_faults(report, healthy):
    text = report(healthy).out
    assert "Every test passed." in text
    assert "Faults" not in text


@pytest.mark.parametrize("options", [[], ["--html"]])
def test_outside_text_stays_text(report, broken, options):
    broken["environment"]["devices"][0]["name"] = MARKUP
    broken["environment"]["findings"] = [{"id": "x", "problem": MARKUP, "fix": "- Type `a <b>`."}]
    crash_in(broken).update(stderr=f"```\n{MARKUP}", detail=MARKUP)
    out = report(broken, *options).out
    page = Page(out, markdown=not options)
    assert set(page.tags) <= OUR_TAGS
    assert not page.attributes & {"src", "href"}
    assert page.text.count("<img src=x> | **b** [a](b) ```") >= 5
    assert "\x1b" not in out


def test_outside_text_cannot_change_a_script(report, broken):
    def programs():
        return [
            ast.dump(ast.parse(each["script"].encode()))
            for each in json.loads(report(broken, "--json").out)["reproducers"]
        ]

    before = programs()
    broken["environment"]["devices"][0]["name"] = crash_in(broken)["detail"] = MARKUP
    assert programs() == before != []


@settings(max_examples=150)
@given(st.text("ab1 _*`~[]()<>|\\&#;!-+.:=", min_size=1, max_size=12).map(str.strip).filter(bool))
def test_markdown_shows_any_text_as_it_is(text):
    prose = text.replace("`", "'")
    blocks = [plain_table(["x"], [[text]]), Code(text), Items([prose]), Words(prose)]
    page = Page(to_markdown(blocks), markdown=True)
    assert [line for line in page.text.splitlines() if line] == ["x", text, text, prose, prose]


@pytest.mark.parametrize(("name", "start"), [("r.HTML", "<!doctype"), ("r.json", "{"), ("r.md", "# xcompat")])
def test_the_output_name_chooses_the_format(report, healthy, tmp_path, name, start):
    assert report(healthy, "-o", tmp_path / name)[:2] == (0, "")
    assert (tmp_path / name).read_text().startswith(start)


def test_its_own_json_opens_again(report, broken):
    assert report(report(broken, "--json").out.encode()) == report(broken)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_files_open_however_they_were_saved(report, broken, encoding):
    broken["environment"]["devices"][0]["name"] = "Radeon™"
    text = f"xcompat: Testing...\n{json.dumps(broken, indent=2, ensure_ascii=False)}\ndone\n"
    assert report(text.replace("\n", "\r\n").encode(encoding)) == report(broken)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\x01\x02", "no JSON object"),
        (b"[1]", "no JSON object"),
        (b'{"environment": {', "line 1"),
        (b'{"devices": []}', "no environment"),
        (b'{"schema": 99}', "another version"),
        (b'{"environment": 3, "results": []}', "environment: expected dict"),
        (b'{"seconds": NaN}', "NaN"),
        (b'{"a":' * 100_000, "not a saved probe"),
        (b" " * (SIZE_LIMIT + 1), "over 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(report, healthy, content, cause):
    for done in report(content), report("--diff", healthy, content):
        assert done[:2] == (2, "")
        assert cause in done.err
        assert "probe --json" in done.err


@pytest.mark.parametrize("field", ["op", "dtype", "device", "status"])
def test_an_unknown_name_is_refused(report, broken, field):
    crash_in(broken)[field] = '"); print("'
    assert report(broken).code == 2


def test_wrong_calls_are_refused_and_lose_nothing(report, healthy, tmp_path):
    saved = tmp_path / "mine.json"
    saved.write_text(json.dumps(healthy))
    calls = [
        [tmp_path],
        [tmp_path / "missing.json"],
        [saved, saved],
        ["--diff", saved],
        ["--html", "--json", saved],
        [saved, "-o", saved],
        [saved, "-o", tmp_path / "missing" / "r.md"],
        [saved, "-o", tmp_path / "mine.py"],
        [saved, "-o", tmp_path / "r.pdf"],
        [saved, "-o", tmp_path / "Makefile"],
        [saved, "--html", "-o", tmp_path / "r.json"],
        [saved, "--app", tmp_path],
    ]
    assert [report(*call).code for call in calls] == [2] * len(calls)
    assert json.loads(saved.read_text()) == healthy
    assert list(tmp_path.iterdir()) == [saved]
    assert "put -o before it" in report(tmp_path / "report.html").err


def test_an_address_can_be_copied_from_the_markdown():
    text = to_markdown([Items(["See https://example.org/a_b#c."])])
    assert text.strip() == "- See `https://example.org/a_b#c`."


def test_a_machine_whose_torch_cannot_start_still_gets_a_report(report, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise OSError('cannot load /home/margarethe/libtorch.so')")
    monkeypatch.syspath_prepend(tmp_path)
    done = report()
    assert done.code == 0
    assert "Nothing could be tested" in done.out
    assert "libtorch.so" in done.out
    assert "margarethe" not in done.out


def screen(body, width=80):
    found, out = from_json(Report, body), io.StringIO()
    print_probe(Console(file=out, width=width), found, decide(found))
    return out.getvalue()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("overflow", "no kernel is to blame"),
        ("bad input", "no kernel is to blame"),
        ("wrong", "no route is stored"),
    ],
)
def test_the_verdict_mentions_a_finding_that_left_no_route(report, healthy, kind, words):
    call = next(iter(cases_for("conv2d", "float16").values()))
    finding = CheckFinding(kind, call.op, "vae", call, "what the check said", mended=kind == "wrong")
    healthy["check_findings"] = [to_json(finding)]
    page, shown = report(healthy).out, screen(healthy)
    assert words in page and "what the check said" in page
    assert words in shown and "shows the finding" in shown


@pytest.mark.parametrize("mended", [False, True])
def test_no_hint_erases_routes_or_a_fault_that_stands(healthy, mended):
    call = next(iter(cases_for("conv2d", "float16").values()))
    healthy["check_findings"] = [to_json(CheckFinding("wrong", call.op, "", call, "found", mended=mended))]
    assert re.findall(r"--forget[-\w]*", screen(healthy, 200)) == ["--forget-findings"] * mended


def test_the_terminal_shows_faults_and_folds_the_rest(healthy, broken):
    assert re.search(
        r"Convolution +ok .*\n\.\.\. in training +CRASH .*\nTransposed convolution +CRASH", screen(broken)
    )
    assert "Other operations (3)" in screen(broken)
    assert len(screen(healthy).splitlines()) < 24
    assert len(screen(broken).splitlines()) < 30
    next(each for each in healthy["results"] if (each["op"], each["dtype"]) == ("topk", "float16"))[
        "status"
    ] = "wrong"
    assert re.search(r"Top-k selection .* WRONG fp16", screen(healthy))


@pytest.mark.parametrize("width", [20, 40, 60, 70])
def test_a_narrow_terminal_cuts_no_word(broken, width):
    text = screen(broken, width)
    assert "…" not in text and {"Transposed", "Convolution", "CRASH"} <= set(text.split())


def test_the_terminal_blames_the_kernel_at_the_root_and_points_to_no_absent_fix():
    found = reports.report({"* matmul": "crash", "* blas": "crash", "sdpa math": "crash"}, (reports.CPU,))
    text = screen(to_json(found))
    assert "What went wrong\n- Matrix product on the BLAS library" in text and "fix above" not in text
