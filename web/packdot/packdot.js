// packdot.d.ts documents what is exported.
import { Model } from "./model.js";

export { download } from "./download.js";
export { clearDownloads, downloadedBytes } from "./download_cache.js";
export { ImagePipeline } from "./images.js";
export { whyUnsupported } from "./model.js";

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
