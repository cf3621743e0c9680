"""The references in docs/ agree with the code, and every link of the manual leads somewhere."""

import inspect
import re

import pytest
import typer
import yaml
from harness import ROOT

import rankwise
from rankwise.config.compose import base_config
from rankwise.execution.handle import RunHandle
from workflows.cli.app import app

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = ("cluster", "run", "watch", "debug", "sweep", "stage", "data")


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def documented_keys():
    """Each key of the config reference's tables, with its default as it is written there."""
    rows = re.findall(r"^\| (`[^|]*`) \| ([^|]*) \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    return {key: default for keys, default in rows for key in re.findall(r"`(\w+\.\w+)`", keys)}


def real_keys():
    config = base_config()
    return {f"{section}.{name}": default for section in SECTIONS for name, default in config[section].items()}


def test_the_config_reference_has_every_key_and_no_other():
    assert set(documented_keys()) == set(real_keys())


def test_the_config_reference_has_the_real_defaults():
    """A default in code font is the value itself. One that is left empty, or filled in later, is given in words."""
    stated = {key: yaml.safe_load(text.strip("`")) for key, text in documented_keys().items() if text.startswith("`")}
    assert stated == {key: default for key, default in real_keys().items() if default not in (None, [], {})}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_that_a_page_names_exists(page):
    named = re.findall(r"(?<![\w./-])((?:cluster|watch|sweep|stage)\.[a-z_]+|run\.[a-z_]+(?==))", page.read_text())
    files = {name for name in named if name.endswith((".json", ".py", ".html", ".yaml", ".md"))}
    assert set(named) - files <= set(real_keys())


def real_options(command):
    """Every spelling of each option of a command, and of its subcommands."""
    options = {word for parameter in command.params for word in parameter.opts if word.startswith("-")}
    return options.union(*map(real_options, getattr(command, "commands", {}).values()))


def test_the_command_reference_has_every_command_and_option():
    text = (ROOT / "docs/commands.md").read_text()
    commands = typer.main.get_command(app).commands
    assert set(re.findall(r"^\| `(\w+)", text, re.MULTILINE)) == set(commands)
    rows = re.findall(r"^\| (`-[^|]*) \| ([^|]*) \|", text, re.MULTILINE)
    for name, command in commands.items():
        cells = [options for options, owners in rows if f"`{name}" in owners]
        assert set(re.findall(r"`(-[\w-]+)", " ".join(cells))) == real_options(command), name


def test_the_api_reference_has_every_public_name_and_only_real_arguments():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in rankwise.__all__ if f"rankwise.{name}" not in text] == []
    for name, arguments in re.findall(r"^\| `(\w+)\((.*?)\)` \|", text, re.MULTILINE):
        method = getattr(rankwise.Executor, name, None) or getattr(RunHandle, name)
        assert set(re.findall(r"(\w+)=", arguments)) <= set(inspect.signature(method).parameters), name


def test_the_helpers_reference_has_every_public_name():
    from rankwise import training

    text = (ROOT / "docs/training-helpers.md").read_text()
    assert [name for name in training.__all__ if not re.search(rf"[.`]{name}\b", text)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
