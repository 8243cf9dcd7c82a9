import { ImagePipeline } from "../packdot/packdot.js";
import { Panel, device, hub, megabytes, numberIn } from "./panel.js";

const seconds = (value) => `${value.toFixed(2)} s`;
const SOURCES = { computed: "encoded", memory: "from memory", cache: "from the cache" };

/** Most GPUs that run a browser take long over the model's 1024. */
const USUAL_SIDE = 512;

/** @returns {import("../packdot/packdot.js").PictureOptions} */
function optionsIn(fields) {
  const images = [...fields.images.files];
  const side = (input) => numberIn(input) ?? (images.length > 0 ? undefined : USUAL_SIDE);
  const late = (step, block) => {
    if ((step.value === "") !== (block.value === "")) throw new Error("Give a step and a block.");
    return step.value === "" ? undefined : { step: numberIn(step), block: numberIn(block) };
  };
  return {
    width: side(fields.width),
    height: side(fields.height),
    steps: numberIn(fields.steps),
    seed: numberIn(fields.seed),
    images,
    strength: numberIn(fields.strength),
    guidance: numberIn(fields.guidance),
    negativePrompt: fields.negativePrompt.value,
    reuse: numberIn(fields.reuse),
    ab2: numberIn(fields.ab2),
    skip: late(fields.skipStep, fields.skipBlock),
    tailDelta: late(fields.tailStep, fields.tailBlock),
    profile: fields.profile.checked ? "fine" : undefined,
  };
}

export function setUpPicture(section) {
  const panel = new Panel(section);
  const canvas = panel.find("canvas");

  const { pipeline, address } = panel.find(".load").elements;
  pipeline.addEventListener("change", () => (address.value = ""));
  address.addEventListener("change", () => (pipeline.value = ""));
  const { images } = panel.find(".run").elements;
  panel.find("[name=forget]").addEventListener("click", () => (images.value = ""));

  panel.connect({
    load: ({ transformer, textEncoder, vae, tokenizer, loras, type, textTokens }, signal) =>
      ImagePipeline.load(
        {
          pipeline: address.value.trim() || pipeline.files,
          transformer: transformer.files,
          textEncoder: textEncoder.files,
          vae: vae.files,
          tokenizer: tokenizer.files,
          loras: [...loras.files].map((file) => ({ file })),
        },
        {
          device,
          hub,
          type: type.value,
          textTokens: numberIn(textTokens),
          onProgress: panel.progress,
          onWarning: panel.warn,
          signal,
        },
      ),

    describe: ({ info }) =>
      `FLUX.2 klein · ${megabytes(info.weightBytes)} in the transformer · ${info.device}`,

    async run(model, fields, signal) {
      const steps = [];
      panel.status("Reading the prompt");
      const picture = await model.generate(fields.prompt.value, {
        ...optionsIn(fields),
        onProgress: panel.progress,
        onStep({ done, total, seconds: taken }) {
          steps.push(seconds(taken));
          panel.status(`Step ${done} of ${total}: ${steps.at(-1)}`, done / total);
        },
        onWarning: panel.warn,
        signal,
      });
      Object.assign(canvas, { width: picture.image.width, height: picture.image.height });
      canvas.getContext("2d").putImageData(picture.image, 0, 0);
      canvas.ariaLabel = fields.prompt.value;
      canvas.hidden = false;
      const summary = [
        `Prompt: ${SOURCES[picture.textSource]}, ${seconds(picture.textSeconds)}`,
        `Steps: ${steps.join(", ")}`,
        ...Object.entries(picture.phaseSeconds).map(([name, time]) => `${name}: ${seconds(time)}`),
        `Decoding: ${seconds(picture.decodeSeconds)}`,
        `Seed: ${picture.seed}`,
      ];
      panel.status(summary.join(" · "));
      canvas.scrollIntoView({ block: "nearest" });
    },
  });
}
