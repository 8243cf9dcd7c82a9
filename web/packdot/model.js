// What every model has: its files, its worker, and what it needs of the browser.
import { Connection } from "./connection.js";
import { download } from "./download.js";

export async function whyUnsupported() {
  if (!isSecureContext) return "WebGPU needs a page that comes over HTTPS or from localhost.";
  if (!navigator.gpu) return "This browser has no WebGPU, or it is turned off.";
  if (!(await navigator.gpu.requestAdapter())) {
    return "This browser has WebGPU, but found no GPU that it may use.";
  }
  if (!("Suspending" in WebAssembly)) {
    return "This browser lacks JavaScript Promise Integration (JSPI) for WebAssembly.";
  }
  return null;
}

async function filesOf(source, options) {
  if (typeof source === "string" || source instanceof URL) source = await download(source, options);
  // Not every browser sends a file's path to a worker with it.
  return Array.from(source instanceof File ? [source] : (source ?? []), (file) => ({
    name: file.webkitRelativePath || file.name,
    data: file,
  }));
}

export class Model {
  constructor(connection, info) {
    this._connection = connection;
    this.info = info;
  }

  static async _load(method, parts, { loras = [], ...given }) {
    const sources = { ...parts, ...Object.fromEntries(loras.map(({ file }, i) => [`lora${i}`, file])) };
    const options = { ...given, loraScales: loras.map(({ scale = 1 }) => scale) };
    const reason = options.device === "reference" ? null : await whyUnsupported();
    if (reason) throw new Error(reason);
    const files = {};
    for (const [part, source] of Object.entries(sources)) {
      files[part] = await filesOf(source, options);
    }
    const connection = new Connection();
    const abort = () => connection.close(options.signal.reason);
    options.signal?.addEventListener("abort", abort);
    try {
      options.signal?.throwIfAborted();
      return new this(connection, await connection.call(method, options, files));
    } catch (error) {
      connection.close();
      throw error;
    } finally {
      options.signal?.removeEventListener("abort", abort);
    }
  }

  close() {
    this._connection.close();
  }
}
