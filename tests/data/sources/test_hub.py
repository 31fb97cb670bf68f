"""A hub on loopback that limits its rate, or fails to serve a file."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from sketchax.data import Published, Text
from sketchax.data.sources.hub import ModelRepository
from sketchax.errors import UserError
from sketchax.pretrained import Pretrained
from tests.support.published_models import LLAMA_CONFIG

DISCONNECT = 0  # In place of a status: the connection is closed with no response.
FILES = Text().tokenizer.files | {"config.json": json.dumps(LLAMA_CONFIG), "generation_config.json": '{"top_k": 3}'}
FILES |= {"chat_template.jinja": "T"}


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        failures = self.server.failures.get(name)
        status = 200 if name in FILES else 404
        if failures:
            status = failures.pop()
        content = FILES[name].encode() if status == 200 else b""
        if status != DISCONNECT:
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(content).hexdigest()}
            if status == 404 and not self.server.is_mirror:
                headers["X-Error-Code"] = "EntryNotFound"
            self.send_response(status)
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Yields the server. `failures` maps a file's name to the statuses of its next responses."""
    with http.server.HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.failures = {}
        server.is_mirror = False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        huggingface_hub.close_session()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def read_template():
    return Published("own/tiny").build(None).files["chat_template.jinja"]


def read_top_k():
    return Pretrained("own/tiny").read_generation_config()["top_k"]


@pytest.mark.parametrize("status", [429, 503])
def test_rate_limited_request_is_retried(hub, status):
    hub.failures["config.json"] = [status] * 3
    assert ModelRepository("own/tiny", "config.json").main_path.read_text() == FILES["config.json"]
    assert not hub.failures["config.json"]


@pytest.mark.parametrize("status", [403, 429, 500, DISCONNECT])
@pytest.mark.parametrize(
    ("name", "read", "expected"),
    [("chat_template.jinja", read_template, "T"), ("generation_config.json", read_top_k, 3)],
)
def test_failed_download_is_not_treated_as_an_absent_file(hub, monkeypatch, status, name, read, expected):
    hub.failures[name] = [status] * 100
    with pytest.raises(UserError, match=f"Cannot fetch {name} of own/tiny"):
        read()
    with monkeypatch.context() as patch:  # The partial cache must not be treated as complete.
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match="Cannot fetch"):
            read()
    hub.failures.clear()
    assert read() == expected


def test_failed_download_raises_when_the_main_file_is_cached(hub):
    ModelRepository("own/tiny", "tokenizer.json")
    hub.failures["chat_template.jinja"] = [429] * 100
    with pytest.raises(UserError, match=r"Cannot fetch chat_template\.jinja of own/tiny.*429"):
        read_template()


def test_plain_404_of_a_mirror_is_an_absent_file_and_the_cache_then_works_offline(hub):
    hub.is_mirror = True
    assert read_template() == "T"
    hub.shutdown()
    hub.server_close()
    assert read_template() == "T"
    assert read_top_k() == 3
