"""The language server, over its real pipes; and the TextMate grammar."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from attnc.dsl import names
from attnc.dsl.library import prelude
from attnc.editor.hover import MEANINGS

GRAMMAR = Path(__file__).parents[2] / "editors" / "vscode" / "attn.tmLanguage.json"
SPEC = """attention a {
  heads = 8; head_dim = 64
  let span = 128  # keys
  mask = window(span)
}
"""


class Editor:
    def __init__(self, server, uri):
        self.server, self.document = server, {"uri": uri}

    def send(self, method, **message):
        body = json.dumps({"jsonrpc": "2.0", "method": method, **message}).encode()
        self.server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.server.stdin.flush()

    def exchange(self, method, **message):
        self.send(method, **message)
        headers = b"".join(iter(self.server.stdout.readline, b"\r\n"))
        return json.loads(self.server.stdout.read(int(re.search(rb"Length: (\d+)", headers)[1])))

    def change(self, text):
        params = {
            "textDocument": self.document | {"version": 2},
            "contentChanges": [{"text": text}],
        }
        return self.exchange("textDocument/didChange", params=params)["params"]["diagnostics"]

    def hover(self, line, character):
        params = {"textDocument": self.document, "position": {"line": line, "character": character}}
        result = self.exchange("textDocument/hover", id=2, params=params)["result"]
        return result and result["contents"]["value"]


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    command = [sys.executable, "-m", "attnc", "lsp"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        editor = Editor(server, (tmp_path_factory.mktemp("specs") / "unsaved.attn").as_uri())
        editor.exchange("initialize", id=1, params={"processId": None, "capabilities": {}})
        opened = editor.document | {"languageId": "attn", "version": 1, "text": ""}
        editor.exchange("textDocument/didOpen", params={"textDocument": opened})
        yield editor
        editor.exchange("shutdown", id=3)
        editor.send("exit")
        assert server.wait(30) == 0


@pytest.mark.lengthy
def test_errors_and_slips_come_and_go_with_the_text(editor):
    first, second = editor.change(SPEC.replace("head_dim", "head_dims").replace("(span", "(spam"))
    assert "did you mean `head_dim`?" in first["message"] and first["severity"] == 1
    assert second["range"] == {
        "start": {"line": 3, "character": 16},
        "end": {"line": 3, "character": 20},
    }
    (slip,) = editor.change(SPEC.replace("window(span)", "q - k < span"))
    assert slip["severity"] == 2
    assert editor.change(SPEC.replace("\n", "\r\n")) == []


def test_hover(editor):
    editor.change(SPEC)
    assert "q - 127 <= k < q + 1" in editor.hover(3, 3)
    assert "0 <= q - k < n" in editor.hover(3, 10)
    assert "let span = 128  # keys" in editor.hover(3, 17)
    assert "Required" in editor.hover(1, 2)
    assert editor.hover(2, 21) is None


def test_hover_and_the_grammar_know_every_name_of_the_language():
    assert MEANINGS.keys() == {
        *names.FIELDS,
        *names.INDEXER_FIELDS,
        *names.BUILTINS,
        *names.SLOT_BUILTINS,
    }
    patterns = [pattern["match"] for pattern in json.loads(GRAMMAR.read_text())["patterns"]]
    words = [
        *MEANINGS,
        *names.FUNCTIONS,
        *names.WORDS,
        *names.OPEN_DIMS,
        *prelude(),
        "1e-6",
        "0xff",
    ]
    assert [w for w in words if not any(re.fullmatch(pattern, w) for pattern in patterns)] == []
