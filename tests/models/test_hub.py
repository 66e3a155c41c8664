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


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = REPLIES["gated" if "gated" in self.path else "absent"]
        self.send_response_only(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    do_HEAD = do_GET


def locate(name, port, cache):
    program = (
        "import sys, rljax, rljax.models.hub as hub\n"
        f"try: hub.locate({name!r}, weights=False)\n"
        "except rljax.RljaxError as error: print(error)"
    )
    hub = {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(cache),
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "0",
    }
    return subprocess.check_output([sys.executable, "-c", program], env=os.environ | hub, text=True)


@pytest.mark.parametrize(
    ("name", "message"), [("gated", "Accept its terms"), ("absent", "Check the spelling")]
)
def test_the_hub_refuses(tmp_path, name, message):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert message in locate(f"owner/{name}", server.server_port, tmp_path)
        finally:
            server.shutdown()


def test_no_network(tmp_path):
    with socket.socket() as deaf:  # Bound, but not listening.
        deaf.bind(("127.0.0.1", 0))
        assert "Check the network" in locate("owner/model", deaf.getsockname()[1], tmp_path)


def test_a_models_own_code_is_never_run(tmp_path):
    folder = tiny.write_model(tmp_path / "model", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own.Slow", "own.Fast"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    rljax.Trainer(tiny.config(folder, tmp_path / "run"))
    assert not (tmp_path / "ran").exists()
