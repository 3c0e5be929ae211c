"""The manual and the notebooks run as written, and the API reference is complete."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pytest
from examples import add_clouds, make_local_fields

import ttcov_nb as tt
from ttcov_nb.__main__ import main
from ttcov_nb.plot import ModelPlots

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
INSTALL_COMMAND = "python3 -m venv .venv && .venv/bin/pip install -q -e "


def read_code_blocks(page):
    """The language and code of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_command(line):
    if line.endswith("-m pytest"):  # Running it here would recurse.
        assert line in (ROOT / ".ci/run").read_text().splitlines()
        return
    tokens = shlex.split(re.sub(rf"^({re.escape(INSTALL_COMMAND)}\S+ && )?\.venv/bin/", "", line))
    if tokens[:2] == ["jupyter", "lab"]:  # It would block, and `test_notebook_runs` covers the notebooks.
        assert len(tokens) == 3
        assert ROOT / tokens[2] in NOTEBOOKS
        return
    program, flag, module, *arguments = tokens
    assert (program, flag, module) == ("python", "-m", "ttcov_nb")
    if arguments == ["--help"]:
        subprocess.run([sys.executable, flag, module, *arguments], check=True)
    else:
        assert main(arguments) == 0


def get_public_members(cls):
    return [name for name in vars(cls) if not name.startswith("_")]


def find_documented_names(markdown, heading):
    """The names that have an entry in the sections whose level-2 heading is ``heading``, or contains it as a word.

    An entry is a code span in the first column of a table row that has a description, or a level-3 heading.
    """
    names = set()
    for section in re.split(r"^## ", markdown, flags=re.MULTILINE)[1:]:
        title, _, body = section.partition("\n")
        if re.search(rf"\b{heading}\b", title):
            entries = re.findall(r"^\|([^|\n]*)\|[^|\n]*\w", body, re.MULTILINE)
            entries += re.findall(r"^### (.*)", body, re.MULTILINE)
            code_spans = re.findall(r"`([^`]*)`", " ".join(entries))
            names |= {span.partition("(")[0].rpartition(".")[2] for span in code_spans}
    return names


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notebooks").symlink_to(ROOT / "notebooks")
    namespace = {"__name__": "__main__"}
    for language, code in read_code_blocks(page):
        assert language in ("python", "sh", "mermaid")
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "sh":
            for line in code.splitlines():
                run_command(line)
    plt.close("all")


@pytest.mark.parametrize("prefix", ["", ".venv/bin/", f'{INSTALL_COMMAND}".[test]" && .venv/bin/'])
def test_jupyter_command_must_name_existing_notebook(prefix):
    run_command(f"{prefix}jupyter lab notebooks/{NOTEBOOKS[0].name}")
    with pytest.raises(AssertionError):
        run_command(f"{prefix}jupyter lab notebooks/missing.ipynb")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


PUBLIC_NAMES = {
    "Fitting": [name for name in tt.__all__ if name.islower() and callable(getattr(tt, name))],
    "FillResult": get_public_members(tt.FillResult),
    "Model": get_public_members(tt.Model),
    "Posterior": get_public_members(tt.Posterior),
    "EOFs": get_public_members(tt.EOFs),
    "Diagnostics": get_public_members(tt.Diagnostics),
    "Plots": get_public_members(ModelPlots),
    "simulate": [name for name in tt.simulate.__all__ if name.islower()],
    "kernels": tt.kernels.__all__,
}


@pytest.mark.parametrize("heading", PUBLIC_NAMES)
def test_api_reference_has_entry_for_each_function_and_member(heading):
    documented = find_documented_names((ROOT / "docs/api.md").read_text(), heading)
    assert set(PUBLIC_NAMES[heading]) - documented == set()


def test_api_reference_names_each_class():
    class_names = {name for name in (*tt.__all__, *tt.simulate.__all__) if not name.islower()}
    documented = re.findall(r"`(?:tt\.)?(\w+)`", (ROOT / "docs/api.md").read_text())
    assert class_names - set(documented) == set()


def test_only_entries_of_the_section_count_as_documented():
    markdown = """
## `Model`
The mean is in prose, as is `variance`.
| `solve(x, rtol)`, `tt.load` | like `matvec` |
| `whiten(x)` | |
## `Posterior`
| `sample(n)` | draws |
"""
    assert find_documented_names(markdown, "Model") == {"solve", "load"}


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Threaded BLAS is very slow beside another test process.
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path), timeout=300, store_widget_state=False)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.slow
def test_documented_alarm_keeps_its_rate_on_samples_with_gaps():
    (code,) = (code for _, code in read_code_blocks(ROOT / "docs/recipes.md") if "def raises_alarm" in code)
    namespace = {"np": np}
    exec(code.partition("\nsample =")[0], namespace)
    samples = make_local_fields(1000, (1, 7, 8)) * np.exp(0.2 * np.random.default_rng(0).normal(size=(1000, 1, 1, 1)))
    model = tt.fit(samples[:60])
    cloudy = add_clouds(samples[500:], 0.5)
    alarms = [namespace["raises_alarm"](model, sample, samples[60:500]) for sample in cloudy]
    assert np.mean(alarms) == pytest.approx(0.05, abs=0.025)
