// From a URL or a hub name to the files that `load` takes.
import { withEntry } from "./download_cache.js";
import { chooseFiles, shardsOf } from "./hub_files.js";

const HUB = "https://huggingface.co";
const HUB_NAME = /^(\w[\w.-]*\/\w[\w.-]*)(?::(.+))?$/;
/** Connections in a row that may break without bringing a byte. */
const ATTEMPTS = 3;

const lastPart = (path) => path.split("/").at(-1);
/** That is how fetch reports a broken connection, and an origin that does not allow CORS. */
const isUnreachable = (error) => error instanceof TypeError;

async function request(url, { signal, headers }, start = 0) {
  const range = start > 0 ? { Range: `bytes=${start}-` } : {};
  // The browser's own cache would keep a second copy.
  const settings = { signal, headers: { ...headers, ...range }, cache: "no-store" };
  const response = await fetch(url, settings);
  if (response.ok || (start > 0 && response.status === 416)) return response;
  throw new Error(`the server answered with status ${response.status}`);
}

/** What tells a file's contents from its earlier ones, if anything does. */
function versionOf({ headers }) {
  return headers.get("ETag") ?? headers.get("Last-Modified") ?? undefined;
}

/**
 * Completes an entry, through broken connections. Without `file.version` and `file.size`, which a
 * hub lists, they come from the server. `report` gets the bytes that are there, and their total.
 */
async function fill(entry, file, options, report) {
  for (let failures = 0; ; ) {
    const had = entry.blob.size;
    try {
      return await fillOnce(entry, file, options, report);
    } catch (error) {
      if (entry.blob.size > had && entry.record.version) failures = 0;
      if (!isUnreachable(error) || ++failures === ATTEMPTS) throw error;
    }
  }
}

async function fillOnce(entry, file, options, report) {
  const isCurrent = (version) => version !== undefined && version === entry.record?.version;
  let done = entry.blob.size;
  if (entry.complete && isCurrent(file.version)) return;
  const resumes = !entry.complete && isCurrent(file.version ?? entry.record?.version);
  let response = await request(file.url, options, resumes ? done : 0);
  const continues = response.status === 206 && isCurrent(file.version ?? versionOf(response));
  if (response.status !== 200 && !continues) {
    await response.body.cancel();
    response = await request(file.url, options);
  }
  if (response.status === 200) {
    const version = file.version ?? versionOf(response);
    if (entry.complete && isCurrent(version)) return response.body.cancel();
    await entry.restart(version);
    done = 0;
  }
  const total = file.size ?? done + Number(response.headers.get("Content-Length"));
  await entry.append(response.body, (bytes) => report((done += bytes), Math.max(total, done)));
  if (file.size !== undefined && done !== file.size) {
    await entry.restart(undefined);
    throw new Error(`${done} bytes came, but the hub lists ${file.size}`);
  }
  await entry.setRecord({ ...entry.record, pieces: entry.pieces.length });
}

/** `file.key` names its place in the cache. */
function fetchBlob(file, options, report = () => {}) {
  return withEntry(file.key, options.signal, async (entry) => {
    try {
      await fill(entry, file, options, report);
    } catch (error) {
      if (!isUnreachable(error) || !entry.complete || file.version) throw error;
      options.onWarning?.(`${options.source} cannot be reached: using the copy in the cache`);
    }
    return entry.blob;
  });
}

async function downloadUrl(url, options) {
  const name = decodeURIComponent(lastPart(url.pathname)).replaceAll("/", "_") || "model";
  const report = (done, total) =>
    options.onProgress?.({ stage: `Downloading ${name}`, done, total });
  return [new File([await fetchBlob({ key: url.href, url }, options, report)], name)];
}

async function downloadFromHub(id, type, given) {
  const hub = (given.hub ?? HUB).replace(/\/+$/, "");
  const options = { ...given, headers: given.token && { Authorization: `Bearer ${given.token}` } };
  const listing = `${hub}/api/models/${id}/revision/main?blobs=true`;
  const { sha, siblings } = JSON.parse(
    await (await fetchBlob({ key: listing, url: listing }, options)).text(),
  );
  const listed = new Map(siblings.map((each) => [each.rfilename, each]));
  const fetchListed = (name, report) => {
    const { size, blobId } = listed.get(name);
    const url = `${hub}/${id}/resolve/${sha}/${name.split("/").map(encodeURIComponent).join("/")}`;
    const file = { key: `${hub}/${id}/${name}`, url, size, version: blobId ?? sha };
    return fetchBlob(file, options, report);
  };
  const names = [...listed.keys()];
  const { chosen, folder } = chooseFiles(names, type);
  for (const name of [...chosen]) {
    chosen.push(...(await shardsOf(name, names, async () => (await fetchListed(name)).text())));
  }
  const total = chosen.reduce((sum, name) => sum + (listed.get(name).size ?? 0), 0);
  const files = [];
  let before = 0;
  for (const name of chosen) {
    const blob = await fetchListed(name, (done, own) => {
      const all = Math.max(total, before + own);
      options.onProgress?.({ stage: `Downloading ${id}`, done: before + done, total: all });
    });
    before += blob.size;
    files.push(new File([blob], folder ? `${lastPart(id)}/${name}` : lastPart(name)));
  }
  return files;
}

export async function download(source, given = {}) {
  const options = { ...given, source: String(source).trim(), headers: undefined };
  const [, id, type = ""] = (typeof source === "string" && HUB_NAME.exec(options.source)) || [];
  try {
    if (id && !/\.(gguf|safetensors)$/.test(id)) return await downloadFromHub(id, type, options);
    return await downloadUrl(new URL(options.source, location.href), options);
  } catch (error) {
    options.signal?.throwIfAborted();
    const cause = isUnreachable(error)
      ? "it cannot be reached, or its server does not allow this page to read it (CORS)"
      : error.message;
    throw new Error(`${options.source}: ${cause}`, { cause: error });
  }
}
