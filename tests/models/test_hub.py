"""What can go wrong in fetching a model, against a stand-in for the Hub on loopback."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

import rljax
from tests import tiny

REPLIES = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound")}


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = REPLIES["gated" if "gated" in self.path else "absent"]
        self.send_response_only(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    do_HEAD = do_GET


def error_from_locating(name, port, cache):
    """Runs in a new process, since huggingface_hub reads its endpoint when it is imported."""
    program = (
        "import sys, rljax, rljax.models.hub as hub\n"
        f"try: hub.locate({name!r}, weights=False)\n"
        "except rljax.RljaxError as error: print(error)"
    )
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(cache),
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "0",
    }
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


@pytest.mark.parametrize(
    ("name", "message"), [("gated", "Accept its terms"), ("absent", "Check the spelling")]
)
def test_a_refusal_by_the_hub_names_the_fix(tmp_path, name, message):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert message in error_from_locating(f"owner/{name}", server.server_port, tmp_path)
        finally:
            server.shutdown()


def test_an_unreachable_hub_names_the_fix(tmp_path):
    with socket.socket() as closed:  # Bound, but not listening.
        closed.bind(("127.0.0.1", 0))
        assert "Check the network" in error_from_locating(
            "owner/model", closed.getsockname()[1], tmp_path
        )


def test_a_models_custom_code_is_never_run(tmp_path):
    folder = tiny.write_model(tmp_path / "model", auto_map={"AutoConfig": "custom.Config"})
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["custom.Slow", "custom.Fast"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    rljax.Trainer(tiny.config(folder, tmp_path / "run"))
    assert not (tmp_path / "ran").exists()
