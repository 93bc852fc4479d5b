"""The manual's recipes, Python, keys and links."""

import ast
import builtins
import re
import runpy
import symtable

import pytest

import hybridrl
from hybridrl.core.config.loading import all_keys
from tests.manual.pages import PAGES, blocks, each_block, printed, prose
from tests.runs import PROJECT, ROOT, metrics, train

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_recipe_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "scripts/recipe_reference.py"))["reference"]()
    assert (ROOT / "docs/recipe.md").read_text() == made + "\n"


@each_block("yaml")
def test_a_recipe_loads(block, folder, monkeypatch):
    for name in re.findall(r"\$\{env:(\w+)", block.text):
        monkeypatch.setenv(name, "made-up")
    (folder / "printed.yaml").write_text(block.text)
    only_comments = all(line.startswith("#") for line in block.text.splitlines())
    assert (hybridrl.Recipe.load("printed.yaml") == hybridrl.Recipe()) == only_comments


def names_of(*blocks):
    names = {"__name__": "printed"}
    exec("\n".join(block.text for block in blocks), names)
    return names


def globals_read(scope):
    own = {x.get_name() for x in scope.get_symbols() if x.is_global() and x.is_referenced()}
    return own.union(*map(globals_read, scope.get_children()))


@each_block("python", but="python.md")  # test_python.py runs that page.
def test_python_runs_and_uses_only_what_is_public(block, folder):
    defined = {*names_of(block), *vars(builtins)}
    assert globals_read(symtable.symtable(block.text, block.page, "exec")) <= defined
    used = re.findall(r"(?:\bhybridrl\.|from hybridrl import )(\w+)", block.text)
    assert set(used) <= set(hybridrl.__all__)


def test_the_role_works_as_printed(tiny_model, tmp_path):
    (block,) = [x for x in blocks("python", page="extending.md") if "class JudgeGroup" in x.text]
    (tmp_path / "judge.py").write_text(block.text)
    settings = {"roles.judge.group": f"{tmp_path}/judge.py:JudgeGroup", "train.steps": 1}
    (line,) = metrics(train(tiny_model(), tmp_path, settings))
    assert line["judged_tokens"] == line["response/length"]
    (own,) = (
        value for name, value in line.items() if re.fullmatch("reward/parts/(?!judge).*", name)
    )
    assert abs(line["reward/mean"] - own + 0.01 * line["judged_tokens"]) < 1e-9


def test_the_reward_functions_work_as_printed():
    names = names_of(*blocks("python", page="rewards.md"))
    assert [names["brief"](text, "7", level=1) for text in ("7", "8", "7" * 200)] == [1, 0, 0]
    assert names["shortest"](["ab", "a", "abc"]) == [0, 1, 0]


@each_page
def test_the_keys_that_are_named_exist(page):
    text = page.read_text()
    if page.name == "migrating.md":  # Its other columns are other trainers' keys.
        text = " ".join(re.findall(r"^\|[^|]*", text, re.MULTILINE))
    sections = "|".join(set(hybridrl.Recipe.model_fields) - {"roles"})
    named = set(re.findall(rf"(?<![\w./-])(?:{sections})\.[a-z_]+\b(?!\*)", text))
    files = {x for x in named if re.search(r"\.(md|py|jsonl?|yaml|safetensors)$", x)}
    shows_the_loop = page.name in ("README.md", "extending.md", "api.md", "python.md")
    of_a_run = {x for x in named if x.startswith("run.") and shows_the_loop}
    columns = {"reward_model.ground_truth"}
    assert named - files - of_a_run - columns - set(all_keys(hybridrl.Recipe)) == set()


def test_every_extra_is_explained():
    explained = re.findall(r"`([\w-]+)`", prose(ROOT / "docs/install.md").partition("## Extras")[2])
    assert set(PROJECT["optional-dependencies"]) <= set(explained)


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_manual_stays_short():
    manual = [page for page in PAGES if page.name != "CONTRIBUTING.md"]
    assert sum(len(page.read_text().split()) for page in manual) <= 27_500


def test_the_readme_shows_the_real_loop():
    def statements(text):
        (function,) = (x for x in ast.parse(text).body if getattr(x, "name", "") == "loop")
        return ast.dump(function.body[-1])

    real = (ROOT / "hybridrl/driver/loop.py").read_text()
    assert statements(printed("python", "README.md")) == statements(real)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_tour_names_real_files_and_counts_them():
    tour = (ROOT / "docs/tour.md").read_text()
    seams = (ROOT / "docs/architecture.md").read_text()
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", tour + seams):
        assert any((ROOT / x / path).exists() for x in ("", "hybridrl", "tests")), path
    rows = [line.split("|")[1:4] for line in tour.splitlines() if line.startswith("| `")]
    files, records = set(), {record.strip() for _, _, record in rows} - {""}
    for paths, text, _ in rows:
        files |= (own := set(re.findall(r"`(.*?)`", paths)))
        source = "".join((ROOT / "hybridrl" / path).read_text() for path in own)
        assert all(
            re.search(rf"(def|class) {x}\b", source) for x in re.findall(r"`(\w+)[`.]", text)
        )
    assert f"{len(files) + 1} files and {len(records)} records" in tour
