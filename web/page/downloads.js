import { clearDownloads, downloadedBytes } from "../packdot/packdot.js";
import { megabytes } from "./panel.js";

/** The line that says what the cache holds, with the button that empties it. */
export function setUpDownloads(line) {
  const show = async () => {
    // A browser may refuse storage, and then nothing has been downloaded.
    const bytes = await downloadedBytes().catch(() => 0);
    line.querySelector("span").textContent = `Downloaded models take ${megabytes(bytes)}.`;
    line.hidden = bytes === 0;
  };
  line.querySelector("button").addEventListener("click", () => clearDownloads().then(show));
  addEventListener("packdot-idle", show);
  show();
}
