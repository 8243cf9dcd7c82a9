import { ImagePipeline } from "../packdot/packdot.js";
import { Panel, device, megabytes, numberIn } from "./panel.js";

const seconds = (value) => `${value.toFixed(2)} s`;
const SOURCES = { computed: "encoded", memory: "from memory", cache: "from the cache" };

export function setUpPicture(section) {
  const panel = new Panel(section);
  const canvas = panel.find("canvas");

  panel.connect({
    load: ({ pipeline, transformer, textEncoder, vae, type, textTokens }, signal) =>
      ImagePipeline.load(
        {
          pipeline: pipeline.files,
          transformer: transformer.files,
          textEncoder: textEncoder.files,
          vae: vae.files,
        },
        {
          device,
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
        width: numberIn(fields.width),
        height: numberIn(fields.height),
        steps: numberIn(fields.steps),
        seed: numberIn(fields.seed),
        onProgress: panel.progress,
        onStep(step) {
          steps.push(seconds(step.seconds));
          panel.status(`Step ${step.done} of ${step.total}: ${steps.at(-1)}`, step.done / step.total);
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
        `Decoding: ${seconds(picture.decodeSeconds)}`,
        `Seed: ${picture.seed}`,
      ];
      panel.status(summary.join(" · "));
      canvas.scrollIntoView({ block: "nearest" });
    },
  });
}
