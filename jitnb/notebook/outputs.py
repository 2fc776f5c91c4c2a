"""Displays text and HTML in the running cell, in an output that can be changed afterwards."""

from __future__ import annotations

import uuid
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from jitnb.reporting.card import notice
from jitnb.reporting.findings import Finding


class Output:
    """One display, made in the running cell when it is first shown."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._publisher = shell.display_pub
        self._id = uuid.uuid4().hex
        self.is_shown = False
        # Only a kernel can change what it has displayed. A terminal, or `%%capture`, gets each thing once.
        self.is_live = hasattr(self._publisher, "session")

    def show(self, data: dict[str, str], metadata: dict[str, Any] | None = None) -> None:
        self._publisher.publish(data, metadata, transient={"display_id": self._id}, update=self.is_shown)
        self.is_shown = True

    def show_lines(self, lines: list[tuple[str, Finding]]) -> None:
        """Each line is a finding, after the name of its function."""
        words = ((name, finding.subject, finding.message) for name, finding in lines)
        text = "\n".join("   ".join(filter(None, line)) for line in words)
        self.show({"text/plain": text, "text/html": notice(lines) if lines else ""})
