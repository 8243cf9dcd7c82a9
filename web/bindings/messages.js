// worker.js supplies what Module has here.
addToLibrary({
  packdot_send__sig: "vppp",
  packdot_send__deps: ["$UTF8ToString"],
  packdot_send: (json, bytes, size) => {
    const message = JSON.parse(UTF8ToString(json));
    if (size > 0) message.value.bytes = HEAPU8.slice(bytes, bytes + size);
    Module["send"](message);
  },

  packdot_cancelled: () => Module["cancelled"](),
});
