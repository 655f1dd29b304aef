import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lakemill.cli.inspect import app
from lakemill.errors import UsageError
from support.inspection import tiny_model

MARKUP = '</script><img src=x>"{{7*7}}'
ANSWERS = ["--answer", "<", "--against", ">"]
COMMANDS = {
    "attention": [MARKUP],
    "attribution": [MARKUP, *ANSWERS],
    "patch": ["--clean", f"{MARKUP} Mary to", "--corrupted", f"{MARKUP} John to", *ANSWERS],
    "heads": ["--prompt", f"{MARKUP} to"],
    "ccs": ["pairs.jsonl"],
    "swap-graph": ["1.1", "--prompts", "prompts.jsonl"],
}


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    """Runs a command on a model folder, in a directory that has no config."""
    monkeypatch.chdir(tmp_path)
    model, tokenizer = tiny_model("llama")
    # As one token, so that it reaches the pages whole.
    tokenizer = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, eos_token=tokenizer.eos_token)
    tokenizer.add_tokens([MARKUP])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained("<img src=model>")
    rows = {
        "pairs": [{"positive": f"{MARKUP}{n} yes", "negative": f"{MARKUP}{n} no", "label": n % 2} for n in range(20)],
        "prompts": [{"prompt": f"{MARKUP}{n}", MARKUP: f"{MARKUP}{n % 2}"} for n in range(8)],
    }
    for name, content in rows.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, content)))

    def invoke(*arguments):
        result = CliRunner().invoke(app, [*arguments, "--model", "<img src=model>"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") and not value.startswith("#")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_prints_one_json_value_and_writes_a_closed_page_where_text_stays_text(inspect, command):
    value = json.loads(inspect(command, *COMMANDS[command], "--json"), parse_constant=pytest.fail)
    assert value["page"] == str(Path(f"inspect-{command}.html").absolute())
    page = Page(value["page"])
    assert "img" not in page.tags and page.tags.count("script") == (command == "attention")
    assert page.links == []
    assert "<img src=model>" in page.text
    assert command == "ccs" or MARKUP in page.text.replace("·", " ")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_summarises_and_says_where_its_page_is(inspect, command):
    *summary, last = inspect(command, *COMMANDS[command], "--out", "mine.html").splitlines()
    assert summary and last == f"Page: {Path('mine.html').absolute()}"
    assert Path("mine.html").exists()


def test_a_target_file_is_scored_like_the_built_in_pattern_that_it_spells_out(inspect):
    Path("target.json").write_text("[[0, 0, 0], [1, 0, 0], [0, 1, 0]]")
    options = ["--prompt", "When Mary and", "--pattern", "previous-token", "--target", "target.json", "--json"]
    patterns = json.loads(inspect("heads", *options))["patterns"]
    assert patterns["target"] == patterns["previous_token"]


@pytest.mark.parametrize("out", ["pairs.jsonl", "missing/page.html"])
def test_a_page_is_never_written_over_other_kinds_of_file_or_into_a_missing_folder(inspect, out):
    with pytest.raises(UsageError, match="Cannot write the page"):
        inspect("attention", "When", "--out", out)
