"""A report's tables to a JSON file or a self-contained HTML page, and back from either."""

from __future__ import annotations

import json
import os
import re
from importlib import resources
from pathlib import Path

from jitnb import saving
from jitnb.reporting.card import card
from jitnb.reporting.schema import Facts, validate

_DATA_TAG = '<script type="application/json" id="jitnb-data">'
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>jitnb report</title>
<link rel="icon" href="data:,">
<style>
body {{ margin: 24px auto; padding: 0 16px; max-width: 1280px; }}
@media (prefers-color-scheme: dark) {{ .jitnb-card {{ --jp-layout-color0: #121212; --jp-ui-font-color1: #e6e6e6; }} }}
</style>
<div id="jitnb-report">{card}</div>
{data_tag}{data}</script>
<script>{viewer}</script>
</html>
"""


def write(facts: Facts, path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    if file.suffix.lower() == ".json":
        text = json.dumps(facts, indent=1) + "\n"
    elif file.suffix.lower() in (".html", ".htm"):
        text = _page(facts)
    else:
        raise ValueError(f"cannot save a report as {file.name!r}: the name must end in .json or .html")
    saving.write_text(file, text)
    return file


def _page(facts: Facts) -> str:
    """The card, which the dashboard's script replaces where scripts may run."""
    viewer = (resources.files("jitnb") / "notebook/widgets/static/page.js").read_text(encoding="utf-8")
    # No `<` is left in the data, so no text of the user's can end the script element.
    data = json.dumps(facts).replace("<", "\\u003c")
    return _PAGE.format(card=card(facts), data_tag=_DATA_TAG, data=data, viewer=viewer)


def read(path: str | os.PathLike[str]) -> Facts:
    content = Path(path).expanduser().read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    page = re.search(re.escape(_DATA_TAG) + "([^<]*)</script>", text)
    try:
        facts = json.loads(page[1] if page else content)
        validate(facts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {os.fspath(path)!r} as a jitnb report: {error}") from None
    return facts
