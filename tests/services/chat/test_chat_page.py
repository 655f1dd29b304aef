"""The page's chat view in Chromium, against the real server and registry."""

import pytest
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from support.browser import chromium
from support.chat import greedy_answer, instruct_tokenizer, save_instruct_model, turns
from support.serving import configure, promote, register, serving, tiny_model

MARKUP = '<img src=x onerror="window.ran=1">'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    models = [
        AutoModelForCausalLM.from_pretrained(save_instruct_model(folder / str(n), seed=n, noise=0.3)) for n in (1, 2)
    ]
    registry = register(configure(folder), *models, tiny_model())
    for number in (1, 2):
        instruct_tokenizer().save_pretrained(next(folder.glob(f"mill/{number}/**/config.json")).parent)
    promote(registry, 1)
    registry.set_alias("challenger", 2)
    expect.set_options(timeout=60_000)
    with serving("champion", registry.home.config) as client, chromium() as browser:
        client.wait_for("challenger", "mill:2")
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        page.goto(client.url)
        yield page, dict(zip(("champion", "challenger"), models, strict=True)), registry


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def shown(page, name):
    return page.locator(f"article[data-model={name}] .turns li")


def test_champion_and_challenger_each_go_on_from_their_own_answers(served):
    page, models, _ = served
    expect(page.get_by_label("Max tokens")).to_have_value("128")
    page.get_by_label("System instructions").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")
    send(page, MARKUP)
    send(page, "And the lake?")
    for name, model in models.items():
        said = [MARKUP]
        for following in (["And the lake?"], []):
            said += [greedy_answer(model, instruct_tokenizer(), turns(*said, system="Be brief."), 8), *following]
        assert shown(page, name).all_text_contents() == said
    left, right = (page.locator(f"article[data-model={name}]").bounding_box() for name in models)
    assert left["y"] == right["y"] and page.locator("main img").count() == 0


def test_a_refusal_a_new_chat_and_a_model_that_cannot_chat(served):
    page, _, registry = served
    send(page, "x " * 300)
    expect(page.locator("article[data-model=champion] .summary")).to_contain_text("maximum context length")
    registry.set_alias("challenger", 3)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article[data-model=challenger] .summary")).to_contain_text("no chat template")
    send(page, "Hello")
    assert (shown(page, "champion").count(), shown(page, "challenger").count()) == (2, 0)
