"""The GitHub Action and the pre-commit hook."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, SOFTMAX, TOOLS, commit_all, edit, git, needs

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(TOOLS / "conda" / "bin")])


def test_actionlint_accepts_the_action_and_the_example_workflow(write, tmp_path):
    actionlint = needs("actionlint", shutil.which("actionlint", path=PATH))

    def complaints():
        result = subprocess.run(
            [actionlint], cwd=tmp_path, env={"PATH": PATH}, capture_output=True, text=True
        )
        assert bool(result.returncode) == bool(result.stdout), result.stderr
        return result.stdout

    git(tmp_path, "init")
    write("mutkern/action.yml", (ROOT / "action.yml").read_text())
    example = (ROOT / "examples" / "ci" / "workflow.yml").read_text()
    workflow = write(".github/workflows/example.yml", example.replace("OWNER/mutkern@main", "./mutkern"))
    # It reads no more than an action's metadata, so the steps are also shown to it as a workflow.
    inputs = {name: spec | {"type": "string"} for name, spec in ACTION["inputs"].items()}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    steps = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"audit": job}}
    write(".github/workflows/steps.yml", yaml.safe_dump(steps))
    assert not complaints()
    edit(workflow, "arguments:", "args:")
    assert '"args" is not defined' in complaints()


def test_the_actions_step_gates_annotates_and_takes_its_arguments_as_data(softmax, write, tmp_path):
    (step,) = (step for step in ACTION["runs"]["steps"] if step["name"] == "Audit")
    arguments = "'my corpus/checker.py' --corpus 'my corpus' --rule split-* --out '$(touch x)' --device cpu"
    environment = {
        "MUTKERN_ARGUMENTS": f"{arguments}\n--no-explain --min-detection 50",
        "GITHUB_ACTIONS": "true",
        "GITHUB_WORKSPACE": str(tmp_path),
        "GITHUB_STEP_SUMMARY": str(summary := tmp_path / "summary.md"),
    }
    assert step["shell"] == "python" and step["env"]["MUTKERN_ARGUMENTS"] == "${{ inputs.arguments }}"
    words = [sys.executable, write("step.py", step["run"])]
    result = subprocess.run(words, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 1 and "::warning file=my corpus/row.py,line=11," in result.stdout
    assert "The gate FAILED" in summary.read_text() and (tmp_path / "$(touch x)" / "report.json").exists()


def test_the_hook_stops_a_commit_that_weakens_the_checker(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "store"))
    hooks = write("hooks/.pre-commit-hooks.yaml", (ROOT / ".pre-commit-hooks.yaml").read_text()).parent
    repository = {"repo": str(hooks), "rev": "v0", "hooks": [{"id": "mutkern"}]}
    project = write("project/.pre-commit-config.yaml", json.dumps({"repos": [repository]})).parent
    corpus = shutil.copytree(SOFTMAX, project / "softmax", ignore=shutil.ignore_patterns("__pycache__"))
    settings = {
        "checker": "softmax/checker.py",
        "corpus": "softmax",
        "rule": "wrong-exp-base",
        "device": "cpu",
    }
    lines = (f"{key} = {value!r}\n" for key, value in (settings | {"min-detection": 100}).items())
    write("project/pyproject.toml", "[tool.mutkern]\nexplain = false\n" + "".join(lines))
    for folder in (hooks, project):
        commit_all(folder)
    git(hooks, "tag", "v0")
    subprocess.run(["pre-commit", "install"], cwd=project, check=True, capture_output=True)

    edit(corpus / "block.cu", "y[i] = expf", "y[i] =  expf")
    git(project, "commit", "-am", "-")
    assert len(json.loads((project / "mutkern.out" / "report.json").read_text())["mutants"]) == 1
    edit(corpus / "checker.py", "dim=-1))", "dim=-1), atol=9, rtol=9)")
    git(project, "add", "softmax/checker.py")
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        git(project, "commit", "-m", "-")
    assert b"GATE FAILED: detection is 0.0% (0 of 3)" in refusal.value.stderr
