"""A user's code imports the files beside it."""

import importlib
import os
import py_compile
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

from hybridrl.core import plugins
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.driver.user_code import UserCode


@pytest.mark.parametrize("name", ["sub/mine.py:score", "sub.own:score"])
def test_the_installed_command_finds_a_helper(name, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/helper.py").write_text("ONE = 1\n")
    (tmp_path / "sub/tokenize.py").write_text("raise SystemExit\n")
    for file, module in (("mine", "helper"), ("own", "sub.helper")):
        text = f"def score(response):\n    from {module} import ONE\n    return ONE\n"
        (tmp_path / f"sub/{file}.py").write_text(text)
    (tmp_path / "rows.jsonl").write_text('{"response": "a"}\n')
    command = [Path(sys.executable).with_name("hybridrl"), "score", "rows.jsonl", "--reward", name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert '"reward": 1' in done.stdout, done.stderr


def test_each_folder_has_its_own_helper_which_travels_with_the_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    functions = []
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        (folder / "beside.py").write_text(f"def value(): return {value}\n")
        (folder / "mine.py").write_text("import beside\ndef f(): return beside.value()\n")
        functions.append(plugins.resolve(f"{folder}/mine.py:f", "reward"))
    assert [function() for function in functions] == [1, 2]
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    sent = cloudpickle.dumps(functions[1])
    assert subprocess.check_output([sys.executable, "-c", program], input=sent) == b"2\n"


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """A process whose working directory comes first on its path."""
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.chdir(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__spec__")):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "edited", "text"),
    [
        ("named.py:f", "named.py", "def f(): return 1"),
        ("as_module:f", "as_module.py", "def f(): return 1"),
        ("named.py:f", "eager.py", "from eager import f"),
        ("named.py:f", "lazy.py", "def f():\n    import lazy\n    return lazy.f()"),
        ("named.py:f", "bare/deep/inner.py", "from bare.deep import inner\nf = inner.f"),
    ],
)
def test_an_edit_is_run_though_it_keeps_the_files_size_and_time(
    name, edited, text, tmp_path, notebook
):
    (tmp_path / "named.py").write_text(text)
    (file := tmp_path / edited).parent.mkdir(parents=True, exist_ok=True)
    for value in (0, 1, 2):
        file.write_text(f"def f(): return {value}")
        os.utime(file, (10**9, 10**9))
        if value == 0:  # As the user's own import would.
            py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
            continue
        plugins.begin_command()
        assert (function := plugins.resolve(name, "reward"))() == value
        plugins.begin_command()
        assert plugins.resolve(name, "reward") is function


def at_a_new_command(name):
    plugins.begin_command()
    return plugins.resolve(name, "reward")


def test_an_edit_during_a_run_waits_for_the_next_command(tmp_path, notebook):
    (file := tmp_path / "mine.py").write_text("VALUE = 1")
    assert at_a_new_command("mine.py:VALUE") == 1
    file.write_text("VALUE = 22")
    assert plugins.resolve("mine.py:VALUE", "reward") == 1  # As after a worker's restart.
    assert at_a_new_command("mine.py:VALUE") == 22


def test_only_what_an_edit_reaches_is_reloaded_and_a_notebook_keeps_its_modules(tmp_path, notebook):
    files = {"low": "VALUE = 1", "apart": "class Row: pass", "between": "from low import VALUE"}
    files |= dict.fromkeys(("first", "second"), "import apart\nfrom between import VALUE")
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert at_a_new_command("first.py:VALUE") == plugins.resolve("second:VALUE", "reward") == 1
    low, row = importlib.import_module("low"), importlib.import_module("apart").Row
    (tmp_path / "low.py").write_text("VALUE = (")
    with pytest.raises(InputError, match="SyntaxError"):
        at_a_new_command("first.py:VALUE")
    (tmp_path / "low.py").write_text("VALUE = 2")
    assert at_a_new_command("first.py:VALUE") == plugins.resolve("second:VALUE", "reward") == 2
    assert importlib.reload(low) is low and sys.modules["apart"].Row is row


def test_a_copy_of_the_code_has_its_own_helper_and_not_the_working_directorys(tmp_path, notebook):
    (tmp_path / "copy").mkdir()
    for folder, value in ((tmp_path, 1), (tmp_path / "copy", 2)):
        (folder / "helper.py").write_text(f"VALUE = {value}")
        (folder / "mine.py").write_text("import helper\ndef f(): return helper.VALUE")
    (tmp_path / "copy/late.py").write_text("def f():\n    import helper\n    return helper.VALUE")
    helper = importlib.import_module("helper")
    assert [at_a_new_command(f"{x}mine.py:f")() for x in ("", "copy/", "")] == [1, 2, 1]
    assert sys.modules["helper"] is helper
    worker = "from hybridrl.core.plugins import resolve; print(resolve('copy/late.py:f', '')())"
    assert subprocess.check_output([sys.executable, "-c", worker]) == b"2\n"


@pytest.mark.parametrize("has_run_before", [False, True])
def test_a_module_that_the_notebook_imported_and_then_edited_never_runs_as_it_was(
    tmp_path, notebook, monkeypatch, has_run_before
):
    monkeypatch.setattr(sys, "dont_write_bytecode", has_run_before)
    if has_run_before:
        at_a_new_command("math:pi")
    (tmp_path / "low.py").write_text("VALUE = 1")
    (tmp_path / "own.py").write_text("from low import VALUE\ndef f(response): return VALUE")
    own = importlib.import_module("own")
    UserCode.of(Recipe(reward=own.f))
    (tmp_path / "low.py").write_text("VALUE = 22")
    with pytest.raises(InputError, match=r"low.py has been edited .* importlib.reload\(low\)"):
        UserCode.of(Recipe(reward=own.f))
    assert at_a_new_command("own:f")("") == 22
    assert "22" in UserCode.of(Recipe(reward=own.f)).copies()["low.py"]
