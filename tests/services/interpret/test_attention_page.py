"""The one page that has a script, in a real browser."""

from lakemill_serving import interpret
from support.browser import chromium
from support.inspection import tiny_model


def test_choosing_a_head_and_pointing_at_a_cell_shows_its_weight(tmp_path):
    result = interpret.attention(tiny_model("llama"), "When <b>Mary</b> gave")
    (tmp_path / "page.html").write_text(result.to_html(), encoding="utf-8")
    with chromium() as browser:
        page = browser.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "page.html").as_uri())
        page.get_by_role("button", name="1.2").click()
        cell = 440 / len(result.tokens)
        page.locator("#large").hover(position={"x": 90 + 1.5 * cell, "y": 90 + 2.5 * cell})
        assert page.inner_text("#name") == "Head 1.2"
        query, _, share, _, key = page.inner_text("#reading").replace(" (", "(").split()
        assert (query, key) == ("<(2)", "·(1)")
        assert abs(int(share.rstrip("%")) - 100 * result.patterns["1.2"][2][1]) < 1
        assert errors == [] and page.locator("b").count() == 0
