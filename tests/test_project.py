"""The import order of the layers, the wheel's contents, and imports after installation."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
LAYERS = [
    "config",
    "runtime",
    "kernels",
    "linalg",
    "data",
    "decomposition",
    "covariance",
    "estimation",
    "labeled",
    "io",
    "diagnostics",
]
EXPLORE_SCRIPT = """
import sys, numpy as np, xarray as xr, ttcov_nb
data = xr.DataArray(np.random.default_rng(0).normal(size=(20, 3, 4)), dims=("time", "y", "x"))
explorer = data.ttcov.explore(("y", "x"), method="kronecker")
print(sys.modules[type(explorer).__module__].__file__)
"""


def find_imported_names(layer):
    names = set()
    for file in (ROOT / "ttcov_nb" / layer).rglob("*.py"):
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{module}.{alias.name}" for alias in node.names}
    return names


def run_python(executable, arguments, working_directory):
    """Run an interpreter without PYTHONPATH or PYTHONSAFEPATH, and return its standard output."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONSAFEPATH")}
    command = [executable, *arguments]
    result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def run_pip(executable, command, arguments, working_directory):
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python(executable, ["-m", "pip", command, *offline_options, *arguments], working_directory)


@pytest.fixture
def clone(tmp_path):
    """A copy of the source tree, in a directory named ttcov_nb.

    It keeps the compiled kernels and the modification times that validate them.
    """
    directory = tmp_path / "parent" / "ttcov_nb"
    for name in ("ttcov_nb", "widgets"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture
def python(tmp_path):
    """The interpreter of a new virtual environment that can import this one's libraries, but not ttcov_nb."""
    directory = tmp_path / "environment"
    venv.create(directory)
    paths = sysconfig.get_paths("venv", vars={"base": directory, "platbase": directory})
    library_paths = [path for path in sys.path if path and not (Path(path) / "ttcov_nb").exists()]
    (Path(paths["purelib"]) / "libraries.pth").write_text("\n".join(library_paths))
    return Path(paths["scripts"]) / "python"


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    names = find_imported_names(layer)
    imported_layers = {name.split(".")[1] for name in names if name.startswith("ttcov_nb.")}
    assert layer in imported_layers
    assert imported_layers <= {"validation", *LAYERS[: LAYERS.index(layer) + 1]}
    assert any(name.startswith("xarray") for name in names) == (layer in ("labeled", "io"))


def test_import_loads_no_plotting_or_widget_library():
    libraries = {"anywidget", "ipywidgets", "matplotlib", "sklearn", "ttcov_nb.widgets"}
    script = f"import sys, ttcov_nb; print(sorted({libraries} & set(sys.modules)))"
    assert run_python(sys.executable, ["-c", script], ROOT) == "[]"


def test_wheel_contains_every_source_and_data_file(clone, python, tmp_path):
    (clone / "ttcov_nb" / "added").mkdir()
    for name in ("ttcov_nb/added/__init__.py", "ttcov_nb/added/table.csv", "widgets/added.js"):
        (clone / name).touch()
    files = {path for path in clone.glob("*/**") if path.is_file() and "__pycache__" not in path.parts}
    source_names = {path.relative_to(clone).as_posix() for path in files} - {"ttcov_nb/widgets.py"}
    expected = {name if name.startswith("ttcov_nb/") else f"ttcov_nb/{name}" for name in source_names}

    run_pip(python, "wheel", [clone], tmp_path)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == expected
    assert {"ttcov_nb/py.typed", "ttcov_nb/added/table.csv", "ttcov_nb/widgets/added.js"} <= names


def test_regular_install_works_inside_and_outside_clone(clone, python):
    run_pip(python, "install", ["--ignore-installed", "--no-compile", "."], clone)

    assert Path(run_python(python, ["-c", EXPLORE_SCRIPT], clone)).samefile(clone / "widgets" / "explorer.py")
    script = "from ttcov_nb.widgets import Explorer, explorer; print(explorer.__file__)"
    assert Path(run_python(python, ["-c", script], clone.parent)).is_relative_to(python.parent.parent)


def test_editable_install_works_in_parent_of_clone(clone, python):
    run_pip(python, "install", ["--ignore-installed", "--editable", "."], clone)

    assert run_python(python, ["-m", "ttcov_nb", "--help"], clone.parent).startswith("usage: python -m ttcov_nb")
    assert Path(run_python(python, ["-c", EXPLORE_SCRIPT], clone.parent)).samefile(clone / "widgets" / "explorer.py")
