// The page's end of a worker.

const HANDLERS = { progress: "onProgress", step: "onStep", text: "onText", warning: "onWarning" };

/** The JSON of a request, and the typed arrays that it refers to. */
function serialize(fields) {
  const arrays = [];
  const request = JSON.stringify(fields, (key, value) => {
    // A lone surrogate has no UTF-8, so it becomes U+FFFD.
    if (typeof value === "string") return value.toWellFormed();
    if (!ArrayBuffer.isView(value)) return value;
    const index = arrays.push(value.slice()) - 1;
    return { typedArray: value.constructor.name, length: value.length, index };
  });
  return { request, arrays };
}

export class Connection {
  #worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  #queue = Promise.resolve();
  #reject = null;
  #closed = null;

  constructor() {
    this.#worker.onerror = (event) =>
      this.close(new Error(`packdot has stopped: ${event.message ?? "its files did not load"}`));
  }

  /** The core is not re-entrant, so a call waits for those before it. */
  call(method, options, files) {
    const { signal, ...fields } = options;
    const message = serialize({ ...fields, method });
    const cancel = () => this.#worker.postMessage({ cancel: true });
    const run = (resolve, reject) => {
      if (this.#closed) throw this.#closed;
      this.#reject = reject;
      this.#worker.onmessage = ({ data: { type, value } }) => {
        if (type === "result") resolve(value);
        else if (type === "error") reject(new Error(value));
        else if (type === "crash") this.close(new Error(`packdot has stopped: ${value}`));
        else options[HANDLERS[type]]?.(value);
      };
      signal?.addEventListener("abort", cancel);
      this.#worker.postMessage({ ...message, files, cancel: signal?.aborted ?? false });
    };
    const result = this.#queue
      .then(() => new Promise(run))
      .finally(() => signal?.removeEventListener("abort", cancel));
    this.#queue = result.catch(() => {});
    return result;
  }

  /** The heap and the GPU's buffers go with the worker. */
  close(reason = new Error("the model is closed")) {
    this.#closed ??= reason;
    this.#worker.terminate();
    this.#reject?.(this.#closed);
  }
}
