"""A real JupyterLab on loopback, and the few things that the tests do with it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},  # every cell stays in the page
}


class Server:
    """Its settings, data and files are all under `home`, and it serves this checkout's extension."""

    def __init__(self, home, arguments=()):
        self.files = home / "files"
        self.files.mkdir(parents=True, exist_ok=True)
        self.token = secrets.token_hex()
        shutil.copytree(ROOT / "extension/labextension", home / "data/labextensions/jitnb")
        for plugin, values in SETTINGS.items():
            path = home / f"config/lab/user-settings/{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        # The debugger logs an error if a kernel is shut down while it is talking to it.
        (home / "config/labconfig").mkdir()
        disabled = {"disabledExtensions": {"@jupyterlab/debugger-extension": True}}
        (home / "config/labconfig/page_config.json").write_text(json.dumps(disabled))
        environment = {
            **os.environ,
            "JUPYTER_PATH": str(home / "data"),
            "JUPYTER_DATA_DIR": str(home / "data"),
            "JUPYTER_CONFIG_DIR": str(home / "config"),
            "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
            "JUPYTER_TOKEN": self.token,
            "IPYTHONDIR": str(home / "ipython"),
            "PYTHONPATH": str(ROOT),
        }
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",  # the default one asks PyPI what there is
        ]
        log = home / "server.log"
        with log.open("w") as output:
            command = [sys.executable, "-m", "jupyterlab", *options, *arguments]
            self.process = subprocess.Popen(command, cwd=self.files, env=environment, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(StopIteration, ValueError):
                info = json.loads(next((home / "runtime").glob("jpserver-*.json")).read_text())
                self.url = f"http://127.0.0.1:{info['port']}"
                return
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")

    def stop(self):
        self.process.terminate()  # it then shuts its kernels down
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def write_notebook(self, name, sources):
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.files / name)


class Lab:
    def __init__(self, page, server):
        self.page, self.server = page, server

    def start(self):
        self.page.goto(f"{self.server.url}/lab?reset&token={self.server.token}")
        self.page.wait_for_function("() => window.jupyterapp?.restored.then(() => true)")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def open_notebook(self, name):
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def cell(self, index):
        """Of the notebook in front. Those behind it keep their cells in the page."""
        notebook = self.page.evaluate("jupyterapp.shell.currentWidget.id")
        return self.page.locator(f'[id="{notebook}"] .jp-Cell').nth(index)

    def activate(self, index):
        self.page.evaluate("i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index)

    def set_source(self, index, source):
        self.activate(index)
        self.page.evaluate(
            "s => jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(s)", source
        )

    def start_running(self, index):
        self.activate(index)
        self.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell') }")

    def run(self, *indices):
        for index in indices:
            self.activate(index)
            self.command("notebook:run-cell")
            errors = self.cell(index).locator('[data-mime-type="application/vnd.jupyter.stderr"]').all_inner_texts()
            assert not errors, errors

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.locator(f'body[data-jp-theme-name="JupyterLab {name}"]').wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
