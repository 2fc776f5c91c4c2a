/** The script of a report saved as HTML: it replaces the script-free card with the dashboard. */
import { render } from "preact";

import { SavedReport } from "./saved";

const place = document.getElementById("jitnb-report");
const json = document.getElementById("jitnb-data")?.textContent;
if (place && json) {
  place.replaceChildren();
  place.classList.add("jitnb-page");
  render(<SavedReport json={json} />, place);
}
