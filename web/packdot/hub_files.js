// Which files of a repository on the Hugging Face hub make a model.

const SETTINGS = new Set([
  "config.json",
  "generation_config.json",
  "hf_quant_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  "chat_template.json",
  // These change what the weights mean, so the core must see them to apply or refuse them.
  "adapter_config.json",
  "adapter_model.safetensors",
  "hadamard.json",
  "hadamard_packing.json",
]);
/** A file of weights, or the index of their shards. Variants such as model.fp16 are left out. */
const WEIGHTS = /^(diffusion_pytorch_)?model\.safetensors(\.index\.json)?$/;
const PIPELINE = /^(transformer|vae|text_encoder|tokenizer)\//;
const SPLIT = /-\d{5}-of-\d{5}(?=\.gguf$)/;
/** GGUF files that are no model of their own. */
const HELPER = /mmproj|(^|\/)(imatrix|mtp|draft|dflash|eagle3)[^/]*$/i;

const isOfModel = (name) => SETTINGS.has(name) || WEIGHTS.test(name);

/** Q6_K is not in m-Q6_K_L, nor F16 in m-BF16. */
function hasType(name, type) {
  const text = `/${name.toLowerCase()}`;
  return [..."/.-_"].some((before) =>
    [..."/.-"].some((after) => text.includes(before + type.toLowerCase() + after)),
  );
}

function chooseGguf(names, type) {
  const whole = (name) => name.replace(SPLIT, "");
  const files = names.filter((name) => name.endsWith(".gguf") && !HELPER.test(name));
  const models = [...new Set(files.map(whole))];
  if (models.length === 0) throw new Error("it has neither a GGUF file nor a model's safetensors");
  const wanted = type || "Q4_K_M";
  let matches = models.filter((name) => name === whole(wanted) || hasType(name, wanted));
  if (!type && models.length === 1) matches = models;
  if (matches.length !== 1) {
    const choices = (matches.length > 0 ? matches : models).join(", ");
    const count = matches.length > 0 ? "more than one" : "no";
    throw new Error(
      `${count} GGUF file has ${wanted} in its name; after the colon, name one of ${choices}`,
    );
  }
  return files.filter((name) => whole(name) === matches[0]);
}

/** The shards that one of the chosen files names. `read` gives its text. */
export async function shardsOf(name, names, read) {
  if (!name.endsWith(".index.json") || names.includes(name.replace(".index.json", ""))) return [];
  const folder = name.slice(0, name.lastIndexOf("/") + 1);
  const shards = new Set(Object.values(JSON.parse(await read()).weight_map ?? {}));
  return names.filter((other) => other.startsWith(folder) && shards.has(other.slice(folder.length)));
}

/** `type` is what follows the colon. Returns the names, and whether they make a folder. */
export function chooseFiles(names, type) {
  if (type.endsWith(".safetensors")) {
    if (!names.includes(type)) throw new Error(`it has no file ${type}`);
    return { chosen: [type], folder: false };
  }
  if (!type && names.some((name) => name.startsWith("transformer/"))) {
    const chosen = names.filter(
      (name) =>
        ["model_index.json", "scheduler/scheduler_config.json"].includes(name) ||
        (PIPELINE.test(name) && isOfModel(name.replace(PIPELINE, ""))),
    );
    return { chosen, folder: true };
  }
  const hasModel = names.includes("config.json") && names.some((name) => WEIGHTS.test(name));
  if (!type && (hasModel || names.includes("adapter_config.json"))) {
    return { chosen: names.filter(isOfModel), folder: true };
  }
  return { chosen: chooseGguf(names, type), folder: false };
}
