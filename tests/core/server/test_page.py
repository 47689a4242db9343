"""The chat page's jobs, in a real browser and against a real server."""

import io
import json
import re
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from playwright.sync_api import expect

import ggplug
from ggplug.server.models import Models, Offer
from ggplug.server.served import Served
from support.browser import OTHER_NAME, Tab, chromium, listener, proxy
from support.reciting_model import write_reciting_model
from support.servers import Gate, serving_models, wait_until

CODE = 'def f():\n    return "<b>"'
RICH = (
    "Let me *ponder*.</think>## Title\n\nOne **bold** <i>word</i>, for $5 or $6, and $x^2$.\n\n"
    f"```python\n{CODE}\n```\n\n| k | v |\n|---|--:|\n| a<br>b | 1 |\n\n"
    "\\[\n\\boxed{\\frac{1}{\\overline{2}}}\n\\]\n\n"
    "$$\\begin{alignedat}{2}y&z\\end{alignedat}$$\n\n- [x] all done"
)
# @ stands for the address of a listener.
HOSTILE = """![a](@/image) ![b][r] [c](javascript:alert(1)) [d](props?model=x) [e](@/link)

[r]: @/reference

<img src="@/tag" onerror="fetch('@/handler')"><script>fetch("@/script")</script>

<style>@import "@/import"; * { background: url(@/css) }</style><link rel=preconnect href=@>

<iframe src=@/frame></iframe><video poster=@/poster></video><object data=@/object></object>
<svg><image href="@/svg"/></svg><meta http-equiv=refresh content="0;url=@/refresh">
<form action=@/form><input autofocus name=q></form><base href=@/><p style="background:url(@/p)">

<pre><img/src=@/raw </pre> ![x"><img src=@/alt>](@/"><img/src=@/href>)

```"><img/src=@/language>
</code><img src=@/code>
```

$\\includegraphics{@/tex}$ $\\href{@/ref}{x}$ $\\style{background:url(@/style)}{x}$ $\\ref{a}$
$\\def\\a#1{#1\\a{#1}}\\a{x}$ \\[\\begin{alignedat}{99999999}a\\end{alignedat}\\]
$\\text{<img src=@/text>}$ And so it all ends."""


def offer(name, path, template=None, loaded=None, **settings):
    @contextmanager
    def opened():
        own = {"device": "cpu", "threads": 1, "speculation": "none"} | settings
        with ggplug.load(path, **own) as model:
            (loaded if loaded is not None else []).append(model)
            defaults = {"temperature": 0} | ({"max_tokens": 16} if name == "tiny" else {})
            yield Served(name, model, {"chat_template": template}, defaults)

    return Offer(name, opened, sees="mmproj" in settings)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def serve(stack, tiny_model):
    """Starts a server of these models, or of the tiny one."""

    def start(*offers, **access):
        models = Models(partial(list, offers) if offers else offer("tiny", tiny_model))
        return stack.enter_context(serving_models(models, **access))

    return start


@pytest.fixture
def visit(browser, stack):
    """Opens a tab in a new profile, or beside another tab. No script of it may fail."""
    tabs = []

    def open_tab(server, beside=None, **options):
        context = (
            beside.page.context
            if beside
            else browser.new_context(**{"reduced_motion": "reduce"} | options)
        )
        stack.callback(context.close)
        tabs.append(Tab(context, server if isinstance(server, str) else str(server.http.base_url)))
        return tabs[-1]

    yield open_tab
    assert [fault for tab in tabs for fault in tab.faults] == []


def answer(model, *texts, system=None, **options):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    opening = [{"role": "system", "content": system}] if system else []
    return model.chat(opening + messages, **{"max_tokens": 16, "temperature": 0} | options).read()


def asked(tab):
    return [message["content"] for message in tab.sent[-1]["messages"]]


def test_a_reply_streams_as_markdown_with_its_reasoning_folded(serve, visit, tmp_path):
    write_reciting_model(path := tmp_path / "rich.gguf", {"only": RICH})
    loaded = []
    server = serve(offer("rich", path, "{{ messages[-1].content }}<think>", loaded))
    server.http.get("/props?model=rich")
    gate, tab = Gate(loaded[0]), visit(server, permissions=["clipboard-read", "clipboard-write"])
    tab.send("Hi")
    gate.let(2)
    expect(tab.reply.get_by_text("Thinking…")).to_be_visible()
    gate.let(7)
    expect(tab.reply.get_by_role("heading", name="Title")).to_be_visible()
    expect(tab.reply).to_have_attribute("aria-busy", "true")
    gate.let()
    assert "One bold <i>word</i>, for $5 or $6, and" in tab.finished()
    for selector, text in {
        "strong": "bold",
        ".hljs-keyword >> nth=0": "def",
        "td[align=right]": "1",
        "td:has(br)": "ab",
        "p math msup": "x2",
        "math[display=block] mfrac": "12",
        "mtable": "yz",
        "li": "☑ all done",
    }.items():
        expect(tab.replies.last.locator(selector)).to_have_text(text)
    for ruled in ("mrow:has(> mfrac)", "menclose"):
        expect(tab.reply.locator(ruled)).to_have_css("border-top-style", "solid")
    expect(tab.reply.locator(".facts")).to_have_text(re.compile(r"^[\d.]+ tokens/s\d+ tokens"))
    expect(tab.page.get_by_role("status")).to_contain_text("Title")
    expect(tab.reply.get_by_text("ponder")).to_be_hidden()
    tab.reply.get_by_text("Reasoning").click()
    expect(tab.reply.locator("em")).to_have_text("ponder")
    tab.button("Copy the code").click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == CODE


def test_a_slow_drawing_is_followed_by_a_longer_rest(serve, visit):
    draw_twice = """async () => {
        const { throttled } = await import("./page/throttle.js");
        let [now, draws, rests] = [0, 0, []];
        performance.now = () => now;
        const usual = setTimeout;
        window.setTimeout = (then, ms) => usual(then, 0, ms && rests.push(ms));
        const ask = throttled(() => (now += 100, draws += 1));
        await Promise.all([ask(), ask(), ask()]);
        await ask();
        return [draws, rests[0]];
    }"""
    assert visit(serve()).page.evaluate(draw_twice) == [2, 400]


def test_a_models_text_and_the_policy_each_let_nothing_be_fetched(serve, visit, stack, tmp_path):
    address, connections = stack.enter_context(listener())
    script = re.sub("@(?!import)", address, HOSTILE)
    write_reciting_model(path := tmp_path / "hostile.gguf", {"only": script})
    server = serve(offer("hostile", path))
    inject = """address => Promise.all(["img", "link"].map(tag => new Promise(onerror =>
        document.body.append(Object.assign(document.createElement(tag),
            {onerror, src: address, href: address, rel: "stylesheet"}))
    )).concat(fetch(address).catch(() => {})))"""

    unguarded, requests = visit(server, bypass_csp=True), []
    unguarded.page.on("request", lambda request: requests.append(request.url))
    assert unguarded.ask("Hi").endswith("And so it all ends.")
    shown = unguarded.replies.last
    expect(shown).to_contain_text(f'<script>fetch("{address}/script")</script>')
    loading = "img, script, style, link, iframe, video, object, image, meta, form, input, base"
    expect(shown.locator(f"{loading}, [style], [src], math [href]")).to_have_count(0)
    links = shown.locator("a[href]").evaluate_all("all => all.map(a => [a.href, a.rel])")
    assert [f"{address}/image", "noopener noreferrer"] in links
    assert all(href.startswith(address) for href, _ in links)
    expect(shown.get_by_title("is not drawn")).to_contain_text(["def", "99999999"])
    assert not [url for url in requests if url.startswith(address) or "model=x" in url]

    guarded = visit(server)
    guarded.page.evaluate(inject, address)
    with pytest.raises(Exception, match="TrustedHTML"):
        guarded.page.evaluate("document.body.innerHTML = '<b>'")
    assert guarded.faults
    guarded.faults.clear()
    assert connections == []
    unguarded.page.evaluate(inject, address)  # The listener does notice.
    assert connections


def test_stop_edit_and_retry_keep_every_version(serve, visit, model):
    server = serve()
    served = server.models.only.served.model
    gate, tab = Gate(served), visit(server)
    tab.send("Hi")
    gate.let(3)
    whole = answer(model, "Hi")
    expect(tab.replies).to_have_text([part := answer(model, "Hi", max_tokens=3)])
    tab.draft.press("Escape")
    expect(tab.reply).to_contain_text(re.compile(r"about [\d.]+ tokens/s.*Stopped"))
    wait_until(lambda: server.metric('ggplug_replies_total{finish_reason="unfinished"}'))
    gate.let()

    tab.button("Retry").click()
    expect(tab.reply).to_contain_text("2/2")
    assert tab.ask("And?") == answer(model, "Hi", whole, "And?")
    tab.page.get_by_role("button", name="Edit").first.click()
    tab.page.keyboard.press("End")
    tab.page.keyboard.type(" there\n")
    expect(tab.replies).to_have_text([answer(model, "Hi there")])
    tab.finished()
    expect(tab.draft).to_be_empty()
    tab.draft.fill("Unsent")
    tab.page.reload()
    expect(tab.draft).to_have_value("Unsent")
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["Hi", "And?"])
    expect(tab.page.locator(".question").get_by_label("Next version")).to_be_focused()
    tab.button("Previous version").click()
    expect(tab.replies).to_have_text([part])
    tab.button("Edit").click()
    with tab.page.expect_event("dialog", lambda dialog: dialog.type == "beforeunload"):
        tab.page.evaluate("location.reload()")


@pytest.mark.slow
def test_settings_are_sent_and_kept_and_a_full_context_is_trimmed(serve, visit, model):
    tab = visit(serve(), color_scheme="light")
    tab.set(system="S", temperature=1.5, seed=7, max_tokens=9, theme="dark")
    tab.page.reload()
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(23, 25, 28)")
    first = tab.ask("Hi")
    assert first == answer(model, "Hi", system="S", temperature=1.5, seed=7, max_tokens=9)
    tab.ask("x" * 300)
    expect(tab.reply.locator(".error")).to_contain_text("no room")
    expect(tab.reply).to_contain_text("Later replies will not see this question")
    tab.ask("a" * 90)
    assert asked(tab) == ["S", "Hi", first, "a" * 90]
    tab.ask("b" * 120)
    assert asked(tab) == ["S", "b" * 120]
    expect(tab.reply).to_contain_text("Forgot 2 earlier turns")


def test_the_picker_loads_a_model_only_to_answer_and_the_plan_is_drawn(
    serve, visit, tiny_model, tmp_path
):
    split = {"cpu_devices": 2, "device": "cpu:0,cpu:1", "tensor_split": [1, 1]}
    server = serve(
        offer("absent", tmp_path / "none.gguf"),
        offer("embeds", tiny_model, pooling="mean"),
        offer("tiny", tiny_model, **split),
    )
    assert server.http.post("/models/load", json={"model": "embeds"}).is_success
    tab = visit(server)
    expect(tab.page.locator("#model option")).to_have_text(["absent", "tiny"])
    tab.ask("Hi")
    expect(tab.reply.locator(".error")).to_contain_text("absent failed to load")
    tab.pick("tiny")
    tab.button("Plan").click()
    plan = tab.page.get_by_role("dialog", name="Plan")
    expect(plan).to_contain_text("not loaded")
    tab.button("Retry").click()
    expect(plan.locator(".holds")).to_have_text([re.compile("layers? 0"), re.compile("output")])
    assert tab.sent[-1]["model"] == "tiny"
    expect(tab.page.get_by_role("img", name="The model is loaded")).to_be_visible()
    expect(plan.get_by_role("img", name=re.compile(r"\d+% of [\d.]+ GiB"))).to_have_count(2)
    expect(plan.locator(".layers span")).to_have_count(2)
    expect(plan).to_contain_text(re.compile(r"[1-9]\d of 256 tokens"))


@pytest.mark.slow
def test_images_and_text_files_are_attached(serve, visit, tiny_model, tiny_vision):
    from support.seeded_towers import asking, seeded_picture

    attach, picture = "Attach images or text files", seeded_picture(40, 30)
    picture.save(png := io.BytesIO(), "PNG")
    seeded_picture(2400, 300).save(large := io.BytesIO(), "BMP")
    loaded = []
    sees = offer("sees", tiny_vision[0], None, loaded, mmproj=tiny_vision[1], image_max_tokens=16)
    tab = visit(serve(offer("tiny", tiny_model), sees))
    tab.pick("tiny")
    for name, data, kind, cause in [
        ("a.png", png.getvalue(), "image/png", "this model cannot take images"),
        ("b.png", b"\x89PNG", "image/png", "this browser cannot read it"),
        ("c.pdf", b"%PDF\xe9", "application/pdf", "it is no image, and no UTF-8 text"),
    ]:
        tab.give_file(attach, name, data, kind)
        expect(tab.notices).to_contain_text(f"{name} was not attached: {cause}")
    tab.pick("sees")
    tab.set(max_tokens=4)
    tab.give_file(attach, "a.png", png.getvalue(), "image/png")
    tab.give_file(attach, "n.txt", "é\r\n".encode("utf-16"))
    tab.ask("What?")
    own = loaded[0].chat(
        [asking(picture, "File n.txt:\n\né\n\nWhat?")], max_tokens=4, temperature=0
    )
    tab.give_file(attach, "large.bmp", large.getvalue(), "image/bmp")
    tab.ask("And?")
    assert asked(tab)[1] == own.read()
    assert asked(tab)[2][0]["image_url"]["url"].startswith("data:image/jpeg")
    expect(tab.reply.locator(".error")).to_be_hidden()
    tab.page.reload()
    expect(tab.page.get_by_role("img", name="large.bmp")).to_have_js_property("naturalWidth", 2048)
    tab.pick("tiny")
    tab.ask("Still?")
    assert asked(tab)[::2] == ["File n.txt:\n\né\n\nWhat?", "And?", "Still?"]
    expect(tab.reply).to_contain_text("Could not see 2 earlier images")


@pytest.mark.slow
def test_under_a_proxys_prefix_it_asks_for_the_key_and_names_each_refusal(serve, visit, stack):
    def through_proxy(**access):
        port = stack.enter_context(proxy(serve(**access).http.base_url.port, "/llm"))
        return visit(f"http://{OTHER_NAME}:{port}/llm/")

    tab = through_proxy(hosts=[OTHER_NAME], api_keys=["secret"])
    for key, reason in (("wrong", "needs its API key"), ("secret", "refused that key")):
        expect(tab.page.get_by_role("dialog", name="API key")).to_contain_text(reason)
        tab.page.keyboard.type(f"{key}\n")
    expect(tab.page.get_by_role("combobox", name="Model")).to_have_value("tiny")
    tab.page.reload()
    text = tab.ask("Hi")
    assert "secret" not in tab.page.evaluate("JSON.stringify(localStorage)")
    tab.button("Copy").click()
    tab.draft.press("ControlOrMeta+V")
    expect(tab.draft).to_have_value(text)
    tab.page.context.set_offline(True)
    tab.ask("And?")
    expect(tab.reply.locator(".error")).to_contain_text("cannot be reached")

    tab = through_proxy(hosts=["*"])
    tab.ask("Hi")
    expect(tab.reply.locator(".error")).to_contain_text("see --cors-origins")


@pytest.mark.slow
def test_chats_are_listed_renamed_exported_deleted_and_imported(serve, visit):
    tab = visit(serve())
    first = tab.ask("First")
    tab.button("New chat").click()
    expect(tab.questions).to_have_count(0)
    tab.ask("Second")
    tab.titles.first.hover()
    tab.button("Rename").click()
    expect(tab.titles).to_have_text(["Renamed", "First"])
    tab.page.get_by_role("searchbox").fill("fir")
    expect(tab.titles).to_have_text(["First"])
    exported = tab.export()
    tab.titles.first.hover()
    tab.button("Delete").click()
    tab.page.get_by_role("searchbox").fill("")
    expect(tab.titles).to_have_text(["Renamed"])

    whole = json.loads(exported)
    assert (whole["format"], whole["version"], len(whole["chats"])) == ("ggplug-chats", 1, 2)
    circle = whole["chats"][0] | {"messages": [{"parent": 0, "role": "user", "text": ""}]}
    unnamed = whole["chats"][0] | {"id": "\ud800"}
    for data, message in [
        (b"{", "not an export"),
        (json.dumps(whole | {"version": 2}).encode(), "its version is 2"),
        (json.dumps(whole | {"chats": [circle]}).encode(), "chat 1 is damaged"),
        (json.dumps(whole | {"chats": [*whole["chats"], unnamed]}).encode(), "chat 3 is damaged"),
        (b"\xef\xbb\xbf" + exported, "Imported 1 new chat."),
    ]:
        tab.give_file("Import", "chats.json", data)
        expect(tab.notices).to_contain_text(message)
    tab.titles.last.click()
    expect(tab.replies).to_have_text([first])
    tab.button("Delete all").click()
    expect(tab.replies).to_have_count(0)
    tab = visit(f"{tab.page.url}#%", beside=tab)
    expect(tab.page.get_by_text("No chats yet.")).to_be_visible()


def test_two_tabs_share_chats_and_never_overwrite_each_other(serve, visit):
    server = serve()
    gate, one = Gate(server.models.only.served.model), visit(server)
    one.send("Hi")
    expect(one.titles).to_have_text(["Hi"])
    two = visit(one.page.url, beside=one)
    expect(two.reply).to_contain_text("Unfinished")
    two.send("Meanwhile")
    wait_until(lambda: two.page.wait_for_timeout(10) or two.sent)
    gate.let()
    texts = one.finished(), two.finished()
    expect(one.notices).to_contain_text("Another tab changed this chat too")
    chats = {chat["title"]: chat["messages"] for chat in json.loads(two.export())["chats"]}
    assert [message["text"] for message in chats["Hi (copy)"]] == ["Hi", texts[0]]
    assert [message["text"] for message in chats["Hi"]][2:] == ["Meanwhile", texts[1]]

    one.page.get_by_role("link", name="Hi", exact=True).click()
    two.ask("More")
    expect(one.questions).to_have_text(["Hi", "Meanwhile", "More"])


def test_a_full_storage_loses_no_chat(serve, visit):
    server = serve()
    tab, origin = visit(server), str(server.http.base_url).rstrip("/")
    expect(tab.page.get_by_text("No chats yet.")).to_be_visible()
    tools = tab.page.context.new_cdp_session(tab.page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 1})
    text = tab.ask("Kept")
    expect(tab.notices).to_contain_text("storage is full")
    tab.button("New chat").click()
    expect(tab.questions).to_have_count(0)
    tab.ask("Dropped")
    assert json.loads(tab.export())["chats"][1]["messages"][1]["text"] == text

    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin})
    tab.titles.first.hover()
    tab.button("Delete").click()
    expect(tab.notices).to_be_empty()
    tab.page.reload()
    tab.titles.click()
    expect(tab.replies).to_have_text([text])


def test_at_a_phones_width_by_keyboard_and_with_an_input_method(serve, visit):
    tab = visit(serve(), viewport={"width": 340, "height": 640})
    keyboard, tools = tab.page.keyboard, tab.page.context.new_cdp_session(tab.page)
    expect(tab.page.get_by_role("combobox", name="Model")).to_have_value("tiny")
    expect(tab.draft).to_be_focused()
    tools.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    tools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    keyboard.insert_text("日")
    keyboard.press("Shift+Enter")
    keyboard.insert_text("w" * 100)
    keyboard.press("Enter")
    tab.finished()
    assert [sent["messages"][0]["content"] for sent in tab.sent] == ["日\n" + "w" * 100]
    overflows = "all => all.filter(own => own.scrollWidth > own.clientWidth).length"
    assert tab.page.locator("body, main > *:not(.unseen)").evaluate_all(overflows) == 0

    for name in ("Chats", "Plan", "Settings"):
        dialog = tab.page.get_by_role("dialog", name=name)
        expect(dialog).to_be_hidden()
        tab.button(name).press("Enter")
        expect(dialog.locator(":focus")).to_be_visible()
        assert dialog.evaluate_all(overflows) == 0
        keyboard.press("Escape")
        expect(tab.button(name)).to_be_focused()
    assert not re.search(r"- (button|textbox|combobox):?$", tab.page.aria_snapshot(), re.MULTILINE)
