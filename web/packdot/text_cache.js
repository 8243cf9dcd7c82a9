// The folder of DenoiserOptions::text_cache, kept in IndexedDB.

/** It names the database too. */
const FOLDER = "/packdot-text-cache";
/** All are in memory while a pipeline is loaded, and one of klein 4B has 6 MiB. */
const MOST_FILES = 32;

export class TextCache {
  #FS;
  #warn;

  constructor(FS, warn) {
    this.#FS = FS;
    this.#warn = warn;
  }

  /** Returns the folder's path, or null if there is no storage. */
  async open() {
    this.#FS.mkdir(FOLDER);
    this.#FS.mount(this.#FS.filesystems.IDBFS, {}, FOLDER);
    return (await this.#synchronize(true)) ? FOLDER : null;
  }

  async save() {
    const written = (path) => this.#FS.stat(path).mtime;
    const paths = this.#FS
      .readdir(FOLDER)
      .filter((name) => !name.startsWith("."))
      .map((name) => `${FOLDER}/${name}`)
      .sort((a, b) => written(b) - written(a));
    for (const path of paths.slice(MOST_FILES)) this.#FS.unlink(path);
    await this.#synchronize(false);
  }

  /** A browser may refuse storage, and pictures do not depend on it. */
  async #synchronize(fromDatabase) {
    const error = await new Promise((done) => this.#FS.syncfs(fromDatabase, done)).catch((e) => e);
    if (error) this.#warn(`prompts are not kept: IndexedDB failed: ${error.message ?? error}`);
    return !error;
  }
}
