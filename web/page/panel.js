// What the two halves of the page share. Whatever comes from a model or a file is shown through
// textContent or as a text node, so it is never parsed as HTML.

/** As in ?device=webgpu:baseline. */
export const device = new URLSearchParams(location.search).get("device") ?? undefined;
/** A mirror of the Hugging Face hub, as in ?hub=https://example.com. */
export const hub = new URLSearchParams(location.search).get("hub") ?? undefined;

export const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;
/** Undefined for an empty field, which leaves an option at its default. */
export const numberIn = (input) => (input.value === "" ? undefined : input.valueAsNumber);

/** A section with a form that loads a model and one that runs it. */
export class Panel {
  #section;
  #loaded = null;

  constructor(section) {
    this.#section = section;
    this.find("textarea").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      event.target.form.requestSubmit();
    });
  }

  find(selector) {
    return this.#section.querySelector(selector);
  }

  /** Without a fraction, the bar shows only that work goes on. */
  status(text, fraction) {
    this.find(".status").textContent = text;
    if (fraction === undefined) this.find("progress").removeAttribute("value");
    else this.find("progress").value = fraction;
  }

  /** @param {import("../packdot/packdot.js").Progress} progress */
  progress = ({ stage, done, total }) =>
    this.status(`${stage}: ${megabytes(done)} of ${megabytes(total)}`, done / total);

  warn = (message) => this.find(".error").append(`${message}\n`);

  /**
   * @template {{ close(): void }} Model
   * @param {object} actions
   * @param {(fields: any, signal: AbortSignal) => Promise<Model>} actions.load
   * @param {(model: Model) => string} actions.describe
   * @param {(model: Model, fields: any, signal: AbortSignal) => Promise<void>} actions.run
   */
  connect({ load, describe, run }) {
    this.#onSubmit(".load", async (fields, signal) => {
      this.#loaded?.close();
      this.#loaded = null;
      this.find(".model").textContent = "";
      this.status("Opening the files");
      const start = performance.now();
      this.#loaded = await load(fields, signal);
      this.find(".model").textContent = describe(this.#loaded);
      this.status(`Loaded in ${((performance.now() - start) / 1000).toFixed(1)} s`);
    });
    this.#onSubmit(".run", (fields, signal) => run(this.#loaded, fields, signal));
  }

  #onSubmit(selector, work) {
    const form = this.find(selector);
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const stopper = new AbortController();
      this.find(".stop").onclick = () => stopper.abort();
      this.find(".error").textContent = "";
      this.#setBusy(true);
      this.find("footer").scrollIntoView({ block: "nearest" });
      try {
        await work(form.elements, stopper.signal);
      } catch (error) {
        this.status(stopper.signal.aborted ? "Stopped" : "");
        if (!stopper.signal.aborted) this.warn(error.message);
      }
      this.#setBusy(false);
      dispatchEvent(new Event("packdot-idle"));
      this.find("textarea").focus({ preventScroll: true });
    });
  }

  #setBusy(busy) {
    this.#section.ariaBusy = String(busy);
    this.find(".load fieldset").disabled = busy;
    this.find(".run fieldset").disabled = busy || !this.#loaded;
    this.find("progress").hidden = this.find(".stop").hidden = !busy;
  }
}
