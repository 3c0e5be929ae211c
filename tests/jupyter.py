"""Drive JupyterLab or Notebook 7 on 127.0.0.1 in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
TIMEOUT_SECONDS = 120


def wait_for_port(runtime_directory, log_path):
    """Wait until the server has written its whole connection file, and return its port."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for file in runtime_directory.glob("jpserver-*.json"):
            text = file.read_text()
            if text.endswith("}"):
                return json.loads(text)["port"]
        time.sleep(0.1)
    raise TimeoutError(log_path.read_text())


@contextmanager
def run_server(directory, program):
    """Run a server whose files are all in ``directory``, and yield the URL of test.ipynb."""
    token = secrets.token_hex()
    environment = dict(os.environ, IPYTHONDIR=str(directory / "ipython"))
    for name in ("runtime", "config", "data"):
        environment[f"JUPYTER_{name.upper()}_DIR"] = str(directory / name)
    command = [
        *(sys.executable, "-m", program, "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    log_path = directory / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    try:
        port = wait_for_port(directory / "runtime", log_path)
        route = "notebooks" if program == "notebook" else "lab/tree"
        yield f"http://127.0.0.1:{port}/{route}/test.ipynb?token={token}"
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def open_notebook(directory, cells, program="jupyterlab"):
    """Yield a page that shows a notebook of these code cells, none of which has run."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, directory / "test.ipynb")
    with run_server(directory, program) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGUMENTS)
        # Tall enough that the notification in the lower right corner covers no output.
        page = browser.new_page(viewport={"width": 1400, "height": 1900})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.goto(url)
        wait_until_idle(page)
        yield page
        browser.close()


def wait_until_idle(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'")


def run_command(page, command):
    """Start a command of the application, without waiting for it."""
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", command)


def run_cell(page, index):
    """Run a cell, and wait until it has finished."""
    page.evaluate("index => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
    page.evaluate("async () => { await window.jupyterapp.commands.execute('notebook:run-cell') }")
