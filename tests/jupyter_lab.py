"""Drives a real JupyterLab in headless Chromium, for the tests and for scripts/screenshots.py."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE_SECONDS = 90
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session"


class Lab:
    def __init__(self, page, folder, url, token):
        self.page, self.folder, self.url, self.token = page, folder, url, token

    def open(self, *cells):
        notebook = nbformat.v4.new_notebook(cells=list(cells))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / "test.ipynb")
        self.page.goto(f"{self.url}doc/tree/test.ipynb?token={self.token}")
        self.page.wait_for_function(f"{SESSION}?.kernel?.status === 'idle'")

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def restart(self):
        self.command("notebook:clear-all-cell-outputs")
        self.page.evaluate(
            "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }"
        )

    def button(self, name):
        return self.page.locator(".jp-OutputArea").get_by_role("button", name=name, exact=True)

    def choose(self, option):
        menu = self.page.locator(".jp-OutputArea select", has=self.page.locator("option", has_text=option))
        menu.select_option(label=option)


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def jupyter_lab(folder, width=1200, height=1100):
    """A server of its own on a free local port, with all its state in `folder`."""
    names = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / f".{name}") for name in names}
    environment["JUPYTER_TOKEN"] = token = secrets.token_hex()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (folder / ".log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
        )
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium())
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(1000 * PATIENCE_SECONDS)
            expect.set_options(timeout=1000 * PATIENCE_SECONDS / 3)
            yield Lab(page, folder, _wait_for_url(server, folder), token)
    finally:
        server.terminate()
        server.wait(PATIENCE_SECONDS)


def _wait_for_url(server, folder):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        for path in (folder / ".JUPYTER_RUNTIME_DIR").glob("jpserver-*.json"):
            if (text := path.read_text(encoding="utf-8")).endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / '.log').read_text(encoding='utf-8')}")
