import { Model } from "./model.js";

const randomSeed = () => Math.floor(Math.random() * 2 ** 31);

/** The browser decodes a file, turns it upright, and converts its colours to sRGB. */
async function pixelsOf(source) {
  if (source instanceof ImageData && source.colorSpace === "srgb") {
    return { width: source.width, height: source.height, rgba: source.data };
  }
  const bitmap = await createImageBitmap(source).catch((cause) => {
    throw new Error(`${source?.name ?? "an image"} is no picture that this browser can read`, {
      cause,
    });
  });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  return { width, height, rgba: context.getImageData(0, 0, width, height).data };
}

function imageOf({ width, height, rgb }) {
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let i = 0; i < rgb.length; ++i) image.data[i + Math.floor(i / 3)] = rgb[i];
  return image;
}

export class ImagePipeline extends Model {
  static load({ loras = [], ...parts }, options = {}) {
    return this._load("loadImages", parts, { ...options, loras });
  }

  async generate(prompt, options = {}) {
    const denoised = await this.denoise(prompt, options);
    const start = performance.now();
    const image = await this.decode(denoised.latent, options);
    return { ...denoised, image, decodeSeconds: (performance.now() - start) / 1000 };
  }

  denoise(prompt, options = {}) {
    return this.#steps("denoise", prompt, options);
  }

  inspect(prompt, stopAfter, options = {}) {
    return this.#steps("inspect", prompt, { ...options, stopAfter });
  }

  predict(prompt, latent, time, options = {}) {
    return this.#call("predict", { ...options, prompt, latent, time });
  }

  async encode(image, { signal } = {}) {
    return this.#call("encode", { image: await pixelsOf(image), signal });
  }

  async decode(latent, { signal } = {}) {
    return imageOf(await this.#call("decode", { latent, signal }));
  }

  async #steps(method, prompt, options) {
    const seed = options.seed ?? (options.noise ? undefined : randomSeed());
    const images = await Promise.all(Array.from(options.images ?? [], pixelsOf));
    return { ...(await this.#call(method, { ...options, prompt, seed, images })), seed };
  }

  #call(method, options) {
    return this._connection.call(method, options).finally(() => options.signal?.throwIfAborted());
  }
}
