"""The page in Chromium, against the real server and registry."""

import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.serving import (
    KEY,
    TOKEN,
    configure,
    dictating,
    greedy,
    paused,
    payload,
    promote,
    register,
    serving,
    tiny_model,
)

MARKUP = '<img src=x onerror="window.ran=1"></span><script>window.ran=1</script> &amp; 😀'


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    config = configure(tmp_path_factory.mktemp("home"), serve={"api_key": KEY}, sync={"token": TOKEN})
    registry = register(config, tiny_model("llama"), tiny_model("gpt2"))
    promote(registry, 1)
    registry.set_alias("challenger", 2)
    return registry


@pytest.fixture(scope="module")
def client(registry):
    with serving("champion", registry.home.config) as client:
        client.wait_for("challenger", "mill:2")
        yield client


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, client):
    with browser.new_page(viewport={"width": 1200, "height": 800}) as page:
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(client.url)
        enter_key(page, KEY)
        expect(page.get_by_label("API key")).to_be_hidden()
        yield page
        assert errors == []
        assert all(url.startswith(client.url) and KEY not in url for url in urls)


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def ask(page, prompt, max_tokens=20):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Generate").click()


def card(page, name, part=""):
    return page.locator(f"article[data-model={name}] {part}")


def test_champion_and_challenger_answer_side_by_side(page):
    ask(page, "the mill")
    for name, family, version in [("champion", "llama", 1), ("challenger", "gpt2", 2)]:
        expect(card(page, name, ".summary")).to_contain_text("tokens in")
        assert card(page, name, ".completion").text_content() == greedy(tiny_model(family), "the mill", 20)
        assert card(page, name, ".weights").text_content() == f"mill:{version}"
    left, right = (card(page, name).bounding_box() for name in ("champion", "challenger"))
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]


def test_markup_in_a_prompt_or_a_completion_stays_text(page, client):
    with dictating(client, MARKUP):
        ask(page, MARKUP, 100)
        expect(card(page, "champion", ".summary")).to_contain_text("ended its text")
    assert card(page, "champion", ".text").text_content() == MARKUP * 2
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_stop_keeps_the_text_so_far_and_frees_the_slots(page, client):
    left = client.metric("requests_total", status="499")
    with dictating(client, "x" * 99), paused(client, after=3):
        ask(page, "the mill", 500)
        expect(card(page, "champion", ".completion")).to_have_text("xxx")
        page.get_by_role("button", name="Stop").click()
        expect(card(page, "champion", ".summary")).to_have_text("Stopped")
    client.wait_for_load(0)
    assert client.metric("requests_total", status="499") > left
    expect(card(page, "champion", ".completion")).to_have_text("xxx")
    expect(page.get_by_role("button", name="Generate")).to_be_enabled()


def test_a_refused_request_and_a_wrong_key_are_explained(page):
    ask(page, "the mill", 2000)
    expect(card(page, "champion", ".summary")).to_contain_text("Lower max_tokens to")
    page.reload()
    enter_key(page, "not-the-key")
    expect(page.locator("#notice")).to_have_text("The server refused that API key.")


def test_the_page_follows_a_promotion_and_a_push_without_a_reload(page, client, registry):
    promote(registry, 2)
    client.push(payload(tiny_model(), step=50))
    expect(card(page, "champion", ".weights")).to_have_text("mill:2")
    expect(card(page, "challenger", ".summary")).to_contain_text("There is no challenger")
    expect(card(page, "preview", ".weights")).to_have_text("preview:step-50")
