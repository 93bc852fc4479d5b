"""The page of several runs, and that of a branch."""
# ruff: noqa: RUF001 (the page has a minus sign, a dash and a times sign)

from hybridrl.outputs.monitoring.comparison import compare
from tests.outputs.monitoring.folders import add_evaluation, healthy_steps, run_folder, write
from tests.outputs.report.reading import chart, keys_of, line, point_at, rows_of, set_status


def sweep(folder, rights):
    """Make a finished run for each rate and seed, with so many of 100 answers right."""
    for (rate, seed), right in rights.items():
        settings = [f"train.lr={rate}", f"run.seed={seed}"]
        run = run_folder(folder / f"{rate}-{seed}", healthy_steps(10, seed), settings)
        add_evaluation(run, 0, [0] * 100)
        add_evaluation(run, 10, [1] * right + [0] * (100 - right))
        set_status(run, "finished", 10)
        yield run


def test_a_comparison_opens_with_the_keys_that_differ_and_the_ranking(tmp_path, opened):
    rights = {(0.1, 0): 20, (0.1, 1): 22, (0.2, 0): 80, (0.2, 1): 84, (0.3, 0): 81, (0.3, 1): 80}
    runs = list(sweep(tmp_path, rights | {(0.4, 0): 99}))
    set_status(runs[-1], "failed", 10, "no memory")
    page, ranked = opened(*runs), compare(*runs)
    assert page.inner_text(".differing") == "They differ in train.lr."
    assert rows_of(page, "header")[1] == ["train.lr=0.1, seed 1", "0.1-1", "Finished at step 10"]
    best, close, worse = rows_of(page, "#ranking")
    assert best[:4] == ["1. train.lr=0.2", "82%", "80%, 84%", "10"]
    assert close[1] == "80.5%" and close[-1] == "cannot be told from the best"
    low, high = (
        f"−{round(-100 * x, 1):g}" for x in (ranked.ranking[2].low, ranked.ranking[2].high)
    )
    assert worse[-2:] == [f"−61 points ({low} to {high} points)", "worse"]
    assert page.inner_text(".verdict") == ranked.verdict
    assert "Left out: train.lr=0.4." in page.inner_text("#ranking")
    assert keys_of(chart(page, "eval/test/accuracy, mean"))[0] == "train.lr=0.2 (2 seeds) 82%"
    assert page.locator("section").first.get_attribute("id") == "ranking"


def test_runs_that_have_not_finished_are_ranked_at_the_last_step_that_all_have(tmp_path, opened):
    runs = list(sweep(tmp_path, {(0.1, 0): 20, (0.2, 0): 80}))
    add_evaluation(runs[0], 20, [1] * 100)
    for run in runs:
        set_status(run, "stopped", 20)
    assert rows_of(opened(*runs), "#ranking")[0][:4] == ["1. train.lr=0.2", "80%", "80%", "10"]


def test_colours_do_not_repeat_and_the_step_stays_from_run_to_run(tmp_path, opened):
    runs = list(sweep(tmp_path, {(0.1, seed): 50 for seed in range(12)}))
    for seed, run in enumerate(runs):
        for step in (2, 5, 9) if seed != 1 else (4, 9):
            groups = [line(x, f"prompt {x}", f"run {seed}, step {step}") for x in range(2)]
            write(run / f"rollouts/{step:06d}.jsonl", groups)
    page = opened(*runs)
    swatches = chart(page, "Reward").locator(".key i")
    assert len(set(swatches.evaluate_all("all => all.map(x => x.style.borderColor)"))) == 12
    page.select_option("[name=step]", "5")
    page.select_option("[name=group]", "1")
    for seed, step in ((1, 4), (2, 5)):  # The second run has no step 5.
        page.select_option("[name=run]", str(seed))
        assert page.inner_text("article .text") == f"run {seed}, step {step}"
        assert page.inner_text(".prompt").endswith("prompt 1")


def test_a_branch_draws_its_trunk(tmp_path, opened):
    steps = list(healthy_steps(21))
    run = run_folder(tmp_path / "branch", steps[10:])
    write(run / "origin.json", [{"run": "runs/trunk", "step": 10}])
    write(run / "trunk.jsonl", steps[:10])
    add_evaluation(run, 10, [0] * 50 + [1] * 50)
    add_evaluation(run, 21, [1] * 100)
    page = opened(run)
    assert "branched from runs/trunk at step 10" in page.inner_text("header")
    reward, values = chart(page, "Reward"), [f"{row['reward/mean']:.3g}" for row in steps]
    assert point_at(reward, 0.2) == 5
    assert keys_of(reward) == [f"trunk {values[4]}", "reward/mean –"]
    assert point_at(reward, 0.8) == 17
    assert keys_of(reward) == ["trunk –", f"reward/mean {values[16]}"]
    accuracy = rows_of(page, "#evaluation")[0]
    assert (accuracy[2], accuracy[-1]) == ("50% → 100%", "10 → 21")
