// Downloads, kept in the Cache API in pieces, so that one that is cut off can go on. A file is
// the list of its pieces' blobs, and so takes no memory.

const CACHE = "packdot-downloads-1";
const PIECE_BYTES = 32 << 20;

/** The cache takes only URLs for keys. None of these is ever fetched. */
const keyOf = (name, what) => new URL(`/${CACHE}/${encodeURIComponent(name)}/${what}`, location.href);

export async function downloadedBytes() {
  const cache = await caches.open(CACHE);
  let bytes = 0;
  for (const response of await cache.matchAll()) bytes += Number(response.headers.get("X-Bytes"));
  return bytes;
}

export async function clearDownloads() {
  await navigator.locks.request(CACHE, () => caches.delete(CACHE));
}

/** What is kept under one name: a record of JSON, and pieces. */
class Entry {
  #cache;
  #name;
  /** Has the `version` that the pieces are of, and their number as `pieces` once all are there. */
  record = null;
  pieces = [];

  constructor(cache, name) {
    this.#cache = cache;
    this.#name = name;
  }

  async open() {
    this.record = await (await this.#cache.match(keyOf(this.#name, "record")))?.json();
    for (let piece; (piece = await this.#cache.match(keyOf(this.#name, this.pieces.length))); ) {
      this.pieces.push(await piece.blob());
    }
    return this;
  }

  get blob() {
    return new Blob(this.pieces);
  }

  get complete() {
    return this.record?.pieces === this.pieces.length;
  }

  async setRecord(record) {
    await this.#cache.put(keyOf(this.#name, "record"), Response.json(record));
    this.record = record;
  }

  /** From the last piece on, so that what an interruption leaves is still a start. */
  async restart(version) {
    await this.setRecord({});
    while (this.pieces.pop()) await this.#cache.delete(keyOf(this.#name, this.pieces.length));
    await this.setRecord({ version });
  }

  /** Keeps all that arrives, also if the stream then fails. */
  async append(stream, onBytes) {
    let chunks = [];
    let bytes = 0;
    const flush = async () => {
      const piece = new Blob(chunks);
      [chunks, bytes] = [[], 0];
      if (piece.size === 0) return;
      const key = keyOf(this.#name, this.pieces.length);
      await this.#cache.put(key, new Response(piece, { headers: { "X-Bytes": piece.size } }));
      this.pieces.push(await (await this.#cache.match(key)).blob());
    };
    try {
      for await (const chunk of stream) {
        chunks.push(chunk);
        onBytes(chunk.length);
        if ((bytes += chunk.length) >= PIECE_BYTES) await flush();
      }
    } finally {
      await flush();
    }
  }
}

/** Calls `work` with the entry, while no other tab writes to it or clears the cache. */
export function withEntry(name, signal, work) {
  const run = async () => work(await new Entry(await caches.open(CACHE), name).open());
  return navigator.locks.request(CACHE, { mode: "shared", signal }, () =>
    navigator.locks.request(`${CACHE} ${name}`, { signal }, run),
  );
}
