"""A user's code imports the files beside it."""

import os
import py_compile
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

from hybridrl.core import plugins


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
    name, edited, text, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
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
