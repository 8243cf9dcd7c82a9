import { LanguageModel } from "../packdot/packdot.js";
import { Panel, device, hub, megabytes, numberIn } from "./panel.js";

const speed = (count, seconds) => (count > 0 ? `, ${(count / seconds).toFixed(1)} tokens/s` : "");

/** @param {import("../packdot/packdot.js").Answer} answer */
function summary(answer) {
  const cached = answer.reusedTokens > 0 ? ` after ${answer.reusedTokens} cached` : "";
  const dropped = `The context is full: ${answer.droppedMessages} older messages are left out`;
  const drafts = `Drafts: ${answer.acceptedTokens} of ${answer.draftedTokens} accepted`;
  return [
    ...(answer.droppedMessages > 0 ? [dropped] : []),
    `Prompt: ${answer.prefillTokens} tokens${cached}` +
      speed(answer.prefillTokens, answer.prefillSeconds),
    `Answer: ${answer.tokens.length} tokens${speed(answer.decodeSteps, answer.decodeSeconds)}`,
    ...(answer.draftedTokens > 0 ? [drafts] : []),
    `Stopped: ${answer.reason}`,
  ].join(" · ");
}

export function setUpChat(section) {
  const panel = new Panel(section);
  const transcript = panel.find(".transcript");
  /** @type {import("../packdot/packdot.js").Message[]} */
  let messages = [];

  function clear() {
    messages = [];
    transcript.replaceChildren();
  }

  function addBubble(role, text) {
    const bubble = document.createElement("li");
    bubble.className = role;
    bubble.textContent = text;
    return transcript.appendChild(bubble);
  }

  const { files, folder, address } = panel.find(".load").elements;
  for (const chosen of [files, folder, address]) {
    chosen.addEventListener("change", () => {
      for (const other of [files, folder, address]) if (other !== chosen) other.value = "";
    });
  }
  panel.find("[name=clear]").addEventListener("click", clear);

  panel.connect({
    load(fields, signal) {
      clear();
      const picked = address.value.trim() || [...files.files, ...folder.files];
      if (picked.length === 0) throw new Error("Pick a file or a folder, or name a model, first.");
      const context = numberIn(fields.context);
      const callbacks = { onProgress: panel.progress, onWarning: panel.warn };
      const loras = fields.adapter.files.length > 0 ? [{ file: fields.adapter.files }] : [];
      return LanguageModel.load(picked, { device, hub, context, loras, signal, ...callbacks });
    },

    describe: ({ info }) =>
      `${info.name || info.architecture} · ${megabytes(info.weightBytes)} of weights · ` +
      `context of ${info.context} · ${info.device}`,

    async run(model, fields, signal) {
      const content = fields.prompt.value;
      const [question, reply] = [addBubble("user", content), addBubble("assistant", "")];
      panel.status("Reading the prompt");
      try {
        const answer = await model.chat([...messages, { role: "user", content }], {
          temperature: numberIn(fields.temperature),
          maxTokens: numberIn(fields.maxTokens),
          dropTurns: true,
          onText(text) {
            reply.append(text);
            panel.status("Answering");
            panel.find("footer").scrollIntoView({ block: "nearest" });
          },
          signal,
        });
        messages.splice(0, answer.droppedMessages);
        messages.push({ role: "user", content }, { role: "assistant", content: answer.text });
        fields.prompt.value = "";
        panel.status(summary(answer));
      } catch (error) {
        // The message stays in its field, to be changed and sent again.
        question.remove();
        reply.remove();
        throw error;
      }
    },
  });
}
