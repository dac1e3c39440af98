"""Files as editors save them, in places as people name them."""

import json
import shutil

import pytest
from conftest import ROOT, SOFTMAX

import mutkern

FORMS = {
    "CRLF": lambda text, comment: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text, comment: "\ufeff" + text,
    "tabs": lambda text, comment: text.replace("    ", "\t"),
    "other scripts": lambda text, comment: (
        text.replace("\n", f" {comment} größer 行 🙂\n", 1) if comment else text
    ),
}


def audit(folder, form):
    shutil.copytree(SOFTMAX, corpus := folder / "corpus", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "rules" / "precision").mkdir(parents=True)
    shutil.copy(ROOT / "rules" / "precision" / "split-exp.toml", folder / "rules" / "precision" / "mine.toml")
    for path in folder.rglob("*.*"):
        comment = {".cu": "//", ".json": ""}.get(path.suffix, "#")
        path.write_bytes(form(path.read_text(), comment).encode())
    options = {"rule": ["mine", "capped-tile"], "rules": folder / "rules", "device": "cpu"}
    return mutkern.run_audit(corpus / "checker.py", corpus, **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return audit(tmp_path_factory.mktemp("plain"), lambda text, comment: text)


@pytest.mark.parametrize("form", FORMS)
def test_the_result_is_the_same(plain, form, tmp_path):
    report = audit(tmp_path / "my files, größer", FORMS[form])
    keys = ("id", "file", "line", "status", "how", "witness", "cause")
    assert [[m[key] for key in keys] for m in report["mutants"]] == [
        [m[key] for key in keys] for m in plain["mutants"]
    ]
    assert report["families"] == plain["families"] and plain["families"]["precision"]["faults"] == 3
    if form in ("CRLF", "byte-order mark"):
        assert report["provenance"]["hashes"] == plain["provenance"]["hashes"]

    text = json.dumps(plain, indent="\t")
    (stored := tmp_path / "a report.json").write_bytes(
        (text if form == "tabs" else FORMS[form](text, "")).encode()
    )
    assert mutkern.check_gate(report, baseline=stored) == {"passed": True, "failures": [], "notices": []}
