// worker.js supplies what Module has here.
addToLibrary({
  packdot_send__sig: "vp",
  packdot_send__deps: ["$UTF8ToString"],
  packdot_send: (json) => {
    const withArrays = (key, value) => {
      if (!value?.heapArray) return value;
      const { buffer } = HEAPU8.slice(value.address, value.address + value.bytes);
      return new globalThis[value.heapArray](buffer);
    };
    Module["send"](JSON.parse(UTF8ToString(json), withArrays));
  },

  packdot_copy_array__sig: "vip",
  packdot_copy_array: (index, to) => {
    const { buffer, byteOffset, byteLength } = Module["array"](index);
    HEAPU8.set(new Uint8Array(buffer, byteOffset, byteLength), to);
  },

  packdot_cancelled: () => Module["cancelled"](),
});
