import re
import runpy

from tests.runs import ROOT, metrics, train


def test_the_recipe_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "scripts/recipe_reference.py"))["reference"]()
    assert (ROOT / "docs/recipe.md").read_text() == made + "\n"


def test_the_role_in_the_manual_works_as_printed(tiny_model, tmp_path):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    (tmp_path / "judge.py").write_text(code)
    settings = {"roles.judge.group": f"{tmp_path}/judge.py:JudgeGroup", "train.steps": 1}
    (line,) = metrics(train(tiny_model(), tmp_path, settings))
    assert line["judged_tokens"] == line["response/length"]
    assert abs(line["reward/mean"] - line["reward/correct"] + 0.01 * line["judged_tokens"]) < 1e-9


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(((?!http|#)[^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
