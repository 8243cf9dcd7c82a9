// packdot.d.ts documents what is exported.
import { Connection } from "./connection.js";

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

const randomSeed = () => Math.floor(Math.random() * 2 ** 31);

class Model {
  constructor(connection, info) {
    this._connection = connection;
    this.info = info;
  }

  static async _load(method, sources, options) {
    const reason = options.device === "reference" ? null : await whyUnsupported();
    if (reason) throw new Error(reason);
    const files = {};
    for (const [part, source] of Object.entries(sources)) {
      // Not every browser sends a file's path to a worker with it.
      files[part] = Array.from(source instanceof File ? [source] : (source ?? []), (file) => ({
        name: file.webkitRelativePath || file.name,
        data: file,
      }));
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

export class LanguageModel extends Model {
  static load(files, options = {}) {
    return this._load("loadChat", { model: files, tokenizer: options.tokenizer }, options);
  }

  chat(messages, options = {}) {
    return this._connection.call("chat", { ...options, messages });
  }

  tokenize(text) {
    return this._connection.call("tokenize", { text });
  }
}

export class ImagePipeline extends Model {
  static load(files, options = {}) {
    return this._load("loadImages", files, options);
  }

  async generate(prompt, options = {}) {
    const seed = options.seed ?? randomSeed();
    const { width, height, bytes, ...report } = await this._connection
      .call("generate", { ...options, prompt, seed })
      .finally(() => options.signal?.throwIfAborted());
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let i = 0; i < bytes.length; ++i) image.data[i + Math.floor(i / 3)] = bytes[i];
    return { image, seed, ...report };
  }
}
