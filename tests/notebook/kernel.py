"""A real IPython kernel, driven as a notebook's front end would drive it."""

import ast
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ROOT = Path(__file__).parents[2]
TIMEOUT = 300
PRELUDE = "import torch, jitnb\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0);"


@dataclass
class Outcome:
    status: str = ""
    count: int = 0
    printed: str = ""
    stderr: str = ""
    value: str | None = None
    error: tuple | None = None
    traceback: str = ""
    displays: list = field(default_factory=list)  # made by this cell; later updates change them in place
    updates: list = field(default_factory=list)  # the text of each update that was sent, to any display

    @property
    def shown(self):
        return "\n".join(display["data"]["text/plain"] for display in self.displays)


class Kernel:
    def __init__(self):
        self.manager = KernelManager()
        command = [
            sys.executable,
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
            "--HistoryManager.enabled=False",
        ]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.manager.start_kernel(env={**os.environ, "PYTHONPATH": path})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)
        self.displays = {}
        self.ok("%load_ext jitnb")
        # `%reset` collects garbage, which is slow if it has to look through all that compiling imports.
        self.ok("import gc, torch\n__import__('jitnb').compile(torch.sin)(torch.ones(2))\ngc.freeze()")

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def restart_namespace(self):
        self.ok("%reset -f\n__import__('jitnb').reset()\n" + PRELUDE)

    def run(self, cell, interrupt_on=None):
        """`interrupt_on` is printed text at which to press the stop button."""
        request, outcome = self.client.execute(cell, stop_on_error=False), Outcome()
        while True:
            message = self.client.get_iopub_msg(TIMEOUT)
            kind, content = message["msg_type"], message["content"]
            if kind == "status" and content["execution_state"] == "idle":
                if message["parent_header"].get("msg_id") == request:
                    break
            elif kind == "stream" and content["name"] == "stdout":
                outcome.printed += content["text"]
                if interrupt_on and interrupt_on in outcome.printed:
                    interrupt_on = self.manager.interrupt_kernel()
            elif kind == "stream":
                outcome.stderr += content["text"]
            elif kind == "execute_result":
                outcome.value = content["data"]["text/plain"]
            elif kind == "error":
                outcome.error = content["ename"], content["evalue"]
                outcome.traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
            elif kind == "display_data":
                outcome.displays.append(content)
                self.displays[content.get("transient", {}).get("display_id")] = content
            elif kind == "update_display_data":
                self.displays[content["transient"]["display_id"]].update(content)
                outcome.updates.append(content["data"]["text/plain"])
        while (reply := self.client.get_shell_msg(TIMEOUT))["parent_header"]["msg_id"] != request:
            pass  # a slow start leaves answers to repeated requests for the kernel's details
        outcome.status, outcome.count = reply["content"]["status"], reply["content"]["execution_count"]
        return outcome

    def ok(self, cell):
        outcome = self.run(cell)
        assert outcome.status == "ok", outcome.traceback or outcome.stderr
        return outcome

    def value(self, expression):
        return ast.literal_eval(self.ok(f"print(repr({expression}))").printed)

    def facts(self, table, *columns):
        rows = self.value(f"[[row[c] for c in {columns}] for row in jitnb.report().to_dict()[{table!r}]]")
        return [row[0] if len(columns) == 1 else tuple(row) for row in rows]

    def completions(self, text):
        return self.client.complete(text, reply=True, timeout=TIMEOUT)["content"]["matches"]
