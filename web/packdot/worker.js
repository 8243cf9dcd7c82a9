// Runs the core. Only a worker may read a file without waiting, as the core's readers do.
import createCore from "./core.js";
import { mountFiles } from "./files.js";
import { TextCache } from "./text_cache.js";

let core;
let textCache;
let cancelled = false;
let arrays;
let outcome;

/** The last message of a call is held back until the core has returned and the cache is saved. */
function send(message) {
  if (message.type === "result" || message.type === "error") outcome = message;
  else postMessage(message);
}

async function serve(request, files) {
  core ??= await createCore({ send, cancelled: () => cancelled, array: (i) => arrays[i] });
  if (files) request.paths = mountFiles(core.FS, files);
  if (request.method === "loadImages" && request.textCache !== false) {
    textCache = new TextCache(core.FS, (value) => send({ type: "warning", value }));
    request.cacheFolder = await textCache.open();
    if (!request.cacheFolder) textCache = null;
  }
  const text = core.stringToNewUTF8(JSON.stringify(request));
  await core._packdot_serve(text);
  core._free(text);
  if ("prompt" in request) await textCache?.save();
  return outcome;
}

onmessage = async ({ data }) => {
  const { request, files, cancel } = data;
  cancelled = cancel;
  if (!request) return;
  arrays = data.arrays;
  // What JavaScript throws through the core, such as for a file that has changed, ends the model.
  const crash = (error) => ({ type: "crash", value: error.message ?? String(error) });
  postMessage(await serve(JSON.parse(request), files).catch(crash));
};
