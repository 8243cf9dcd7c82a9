/** Why this browser cannot run models, in a sentence for users, or null if it can. */
export function whyUnsupported(): Promise<string | null>;

/**
 * A GGUF or safetensors file, the parts of a split one, or all the files of a folder; or what
 * `download` takes.
 */
export type Files = File | Iterable<File> | string | URL;

/** For a language model, a PEFT folder or a GGUF adapter. The scale is 1 by default. */
export interface Lora {
  file: Files;
  scale?: number;
}

/** Bytes downloaded or read so far. A stage that needs only some of them ends before its total. */
export interface Progress {
  stage: string;
  done: number;
  total: number;
}

export interface DownloadOptions {
  /** For hub names; "https://huggingface.co" by default. */
  hub?: string;
  /** For a private or gated repository. It is sent only to the hub. */
  token?: string;
  onProgress?: (progress: Progress) => void;
  onWarning?: (message: string) => void;
  /** Aborting rejects with the signal's reason. */
  signal?: AbortSignal;
}

/**
 * Takes the URL of one file, or OWNER/NAME, OWNER/NAME:TYPE or OWNER/NAME:FILE on the hub. What has
 * arrived is kept in the browser's storage, so a later call goes on where this one ended.
 */
export function download(source: string | URL, options?: DownloadOptions): Promise<File[]>;
export function downloadedBytes(): Promise<number>;
/** Waits for the downloads that are running. */
export function clearDownloads(): Promise<void>;

export interface LoadOptions extends DownloadOptions {
  /** "webgpu" by default. "reference" is scalar code that needs no GPU, for tiny models only. */
  device?: string;
}

export interface ModelInfo {
  device: string;
  /** Of an ImagePipeline, only the transformer's. */
  weightBytes: number;
  /** The size to which loading made the WebAssembly heap grow. */
  heapBytes: number;
}

export interface LanguageModelInfo extends ModelInfo {
  name: string;
  architecture: string;
  context: number;
  /** In a layer, or 0. Each token goes to `chosenExperts` of them. */
  experts: number;
  chosenExperts: number;
  /** The most keys that a query sees in the layers that have a window, or 0. */
  slidingWindow: number;
  /** Those with DeltaNet in place of attention. */
  recurrentLayers: number;
}

export interface ToolCall {
  id: string;
  type: "function";
  /** Its arguments are a JSON object. */
  function: { name: string; arguments: string };
}

export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  tool_calls?: ToolCall[];
  tool_call_id?: string;
  /** Newlines join the parts of a list. */
  content: string | { type: "text"; text: string }[];
}

/** What is absent is as the model's makers recommend, or else as in the command. */
export interface ChatOptions {
  /** At 0 the likeliest token is always taken. */
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repetitionPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** How many of the latest tokens the penalties see; -1 is all. */
  penaltyWindow?: number;
  /** The answer ends before the first of these. */
  stop?: string | string[];
  /** Leaves out the settings of the model's makers. */
  ignoreModelSampling?: boolean;
  /** Leaves out the oldest turns where the context is full, in place of refusing. */
  dropTurns?: boolean;
  /** From 0 to 2³¹ - 1, and random by default. */
  seed?: number;
  maxTokens?: number;
  /** For models that can reason before they answer. By default the template decides. */
  thinking?: boolean;
  logitBias?: { token: number; bias: number }[];
  /** Functions in OpenAI's form. With any, reasoning and calls are no part of the answer's text. */
  tools?: object[];
  /** Gets the answer as it grows. */
  onText?: (text: string) => void;
  onWarning?: (message: string) => void;
  /** Aborting ends the answer, which resolves with what there is. */
  signal?: AbortSignal;
}

export interface Answer {
  text: string;
  tokens: number[];
  /** Both only with `tools`. */
  reasoning: string;
  toolCalls: ToolCall[];
  reason: "end token" | "token limit" | "context full" | "cancelled" | "stop string";
  /** With `dropTurns`, how many were left out, from the first user's message on. */
  droppedMessages: number;
  /** Of the prompt, found in the cache. */
  reusedTokens: number;
  prefillTokens: number;
  prefillSeconds: number;
  decodeSteps: number;
  decodeSeconds: number;
  /** Verified by speculative decoding. */
  draftedTokens: number;
  acceptedTokens: number;
}

/** Speculative decoding. */
export interface DraftOptions {
  /** By default "auto": n-grams, and the model's MTP head if it has one. */
  draft?: "auto" | "none" | "ngram" | "mtp";
  /** Drafts in each pass, and by default as many as pay. */
  draftTokens?: number;
}

/** A Llama or Qwen chat model in a worker of its own. Calls run one after another. */
export class LanguageModel {
  private constructor();
  /**
   * `context` is in tokens, and by default as trained, up to 8192. `tokenizer` replaces the model's
   * own: a tokenizer.json, with or without the files beside it.
   */
  static load(
    files: Files,
    options?: LoadOptions & DraftOptions & { context?: number; tokenizer?: Files; loras?: Lora[] },
  ): Promise<LanguageModel>;

  readonly info: LanguageModelInfo;

  /** What the messages have in common with those of the last call is not computed again. */
  chat(messages: Message[], options?: ChatOptions): Promise<Answer>;
  /** Spellings of control tokens stay text. */
  tokenize(text: string): Promise<number[]>;
  /** Frees its memory, and rejects the calls that have not ended. */
  close(): void;
}

/** A part that is absent is taken from `pipeline`, the folder of a diffusers pipeline. */
export interface ImageFiles {
  pipeline?: Files;
  transformer?: Files;
  textEncoder?: Files;
  vae?: Files;
  /** For a text encoder that has none, such as ComfyUI's single file. */
  tokenizer?: Files;
  /** They are merged into the transformer. */
  loras?: Lora[];
}

export type LinearGroup =
  | "double"
  | "single_qkv"
  | "single_mlp"
  | "single_output"
  | "conditioning"
  | "ends";

export interface ImageLoadOptions extends LoadOptions {
  /** For the transformer's blocks and for the text encoder, as --type and --text-type. */
  type?: string;
  textType?: string;
  /** Types for groups of the transformer's linears, as --linears. */
  linears?: { [group in LinearGroup]?: string };
  /** The next four are as the command's options of the same names. */
  rotate?: boolean;
  group?: number;
  textLayers?: number[];
  vaeTile?: number;
  /** A prompt is cut or padded to this many; 512 by default. */
  textTokens?: number;
  /** Keeps the projections of prompts in IndexedDB, unless it is false. */
  textCache?: boolean;
  /** Takes a 1-bit or ternary type even for weights that were not trained for it. */
  force?: boolean;
}

/** A token for every 16×16 pixels. Its values are [rows, cols, 128]. */
export interface Latent {
  rows: number;
  cols: number;
  values: Float32Array;
}

export interface PredictOptions {
  /** [tokens, 7680], for a prompt of null. */
  context?: Float32Array;
  /** Latents to refer to. They come before any images. */
  references?: Latent[];
  /** The text encoder is loaded for the first prompt that is not in the cache. */
  onProgress?: (progress: Progress) => void;
  onWarning?: (message: string) => void;
  /** Aborting rejects with the signal's reason, at the latest after the current step. */
  signal?: AbortSignal;
}

export interface PictureOptions extends PredictOptions {
  /** Multiples of 16; by default those of `start` or the first image, or 1024. */
  width?: number;
  height?: number;
  /** 4 by default, or 50 for the base model. */
  steps?: number;
  /** From 0 to 2³¹ - 1, and random by default. */
  seed?: number;
  /** 1 by default, or 4 for the base model. */
  guidance?: number;
  /** What guidance leads away from. */
  negativePrompt?: string;
  /** Falling from at most 1 to at least 0, in place of the steps. */
  times?: number[];
  /** [128, height / 16, width / 16], in place of the seed. */
  noise?: Float32Array;
  /** Pictures to edit or refer to: files, ImageData, canvases and the like. */
  images?: Iterable<ImageBitmapSource>;
  /** A latent to add noise to. */
  start?: Latent;
  /** The share of the steps to run on `start`, or else on the first image. */
  strength?: number;
  /** The approximations of docs/images.md. `ab2` is its factor. */
  reuse?: number;
  ab2?: number;
  skip?: { step: number; block: number };
  tailDelta?: { step: number; block: number };
  /** Runs only this many. */
  doubleBlocks?: number;
  singleBlocks?: number;
  /** Waits for each phase of a step, and reports its time. */
  profile?: "phases" | "fine";
  onStep?: (step: { done: number; total: number; seconds: number }) => void;
}

export interface Denoised {
  latent: Latent;
  /** Undefined if the noise was given. */
  seed: number;
  /** Where the prompt's projection came from; "cache" is IndexedDB. */
  textSource: "computed" | "memory" | "cache";
  textSeconds: number;
  denoiseSeconds: number;
  /** With a profile, summed over the steps. */
  phaseSeconds: Record<string, number>;
  /** What the approximations left out. */
  reusedSteps: number;
  skippedBlocks: number;
  replacedBlocks: number;
}

export interface Picture extends Denoised {
  image: ImageData;
  decodeSeconds: number;
}

/** The leading values of a matrix, and their statistics. */
export interface Preview {
  rows: number;
  cols: number;
  values: Float32Array;
  finite: number;
  nonFinite: number;
  min: number;
  max: number;
  mean: number;
  deviation: number;
}

/** FLUX.2 klein in a worker of its own. Calls run one after another. */
export class ImagePipeline {
  private constructor();
  static load(files: ImageFiles, options?: ImageLoadOptions): Promise<ImagePipeline>;

  readonly info: ModelInfo;

  /** `denoise`, and then `decode`. */
  generate(prompt: string | null, options?: PictureOptions): Promise<Picture>;
  denoise(prompt: string | null, options?: PictureOptions): Promise<Denoised>;
  decode(latent: Latent, options?: { signal?: AbortSignal }): Promise<ImageData>;
  /** The picture's sides must be multiples of 16. */
  encode(image: ImageBitmapSource, options?: { signal?: AbortSignal }): Promise<Latent>;
  /** One evaluation, for a sampler of your own: the velocity of `latent` at `time`. */
  predict(
    prompt: string | null,
    latent: Latent,
    time: number,
    options?: PredictOptions,
  ): Promise<Latent>;
  /** Ends inside the first step, as --stop-after, --text-values and --image-values do. */
  inspect(
    prompt: string | null,
    stopAfter: string,
    options?: PictureOptions & { textValues?: number; imageValues?: number },
  ): Promise<{ text: Preview; image: Preview }>;
  /** Frees its memory, and rejects the calls that have not ended. */
  close(): void;
}
