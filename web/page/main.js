import { whyUnsupported } from "../packdot/packdot.js";
import { setUpChat } from "./chat.js";
import { setUpDownloads } from "./downloads.js";
import { setUpPicture } from "./picture.js";

const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.addEventListener("click", () => {
    for (const other of tabs) {
      other.ariaPressed = String(other === tab);
      document.getElementById(other.getAttribute("aria-controls")).hidden = other !== tab;
    }
  });
}

const reason = await whyUnsupported();
if (reason) {
  document.getElementById("unsupported").textContent =
    `${reason} packdot needs WebGPU and JSPI, as in Chrome or Edge 137 and later.`;
} else {
  setUpChat(document.getElementById("chat"));
  setUpPicture(document.getElementById("picture"));
  setUpDownloads(document.getElementById("downloads"));
  document.querySelector("main").hidden = false;
}
