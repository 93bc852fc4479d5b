import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers

from hybridrl.checkpoints import export
from hybridrl.cli import main
from tests import reference
from tests.runs import rollouts, train, weights


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_any_checkpoint_becomes_the_model_that_sampled_next(
    family, tiny_model, tmp_path, monkeypatch
):
    template = "{{ messages[0].content }} assistant"
    run = train(
        tiny_model(family), tmp_path, {"checkpoint.every": 1, "data.chat_template": template}
    )
    monkeypatch.setattr(export, "FILE_BYTES", 50_000)
    assert main(["export", str(run / "checkpoints/000001")]) == 0
    folder = run / "exports/000001"
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert set(weights(run / "model")) == set(weights(tiny_model(family)))
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template
    assert (folder / "generation_config.json").exists()
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    model = reference.load(folder)
    for each in rollouts(run, 2):
        expected = reference.logprobs(model, each["tokens"], each["loss_mask"])
        torch.testing.assert_close(reference.sampled(each, "logprobs"), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    return train(tiny_model(), tmp_path_factory.mktemp("export"), {"train.steps": 1})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step=7"], "has steps 1"),
        (["--step=best"], "checkpoint.best"),
        (["--adapter"], "has no adapter"),
        (["--output=."], "is not empty"),
    ],
)
def test_a_bad_request_is_explained(run, flags, message, capsys):
    assert main(["export", str(run), *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_push_reaches_a_stand_in_for_the_hub(run):
    requests = {}

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body = requests[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            files = json.loads(body)["files"] if "preupload" in self.path else []
            reply = {
                "url": f"{address}/team/policy",
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in files
                ],
                "commitUrl": f"{address}/team/policy/commit/{'0' * 40}",
                "commitOid": "0" * 40,
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": address,
            "HF_TOKEN": "hf_test",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "*",
        }
        command = [sys.executable, "-m", "hybridrl", "export", run, "--push", "team/policy"]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    commit = [json.loads(x) for x in requests["/api/models/team/policy/commit/main"].splitlines()]
    paths = {each["value"].get("path") for each in commit}
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= paths
