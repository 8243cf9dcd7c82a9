// The browser's own Unicode tables, in place of PCRE2's and utf8proc's.
addToLibrary({
  // UTF8ToString would stop at a NUL, and drop a leading U+FEFF.
  $textDecoder: "=new TextDecoder('utf-8', { ignoreBOM: true })",
  $textAt__deps: ["$textDecoder"],
  $textAt: (text, size) => textDecoder.decode(HEAPU8.subarray(text, text + size)),

  // Returns the size of the result.
  packdot_normalize__sig: "ppppp",
  packdot_normalize__deps: ["$textAt"],
  packdot_normalize: (text, size, out, room) => {
    const normal = textAt(text, size).normalize("NFC");
    return new TextEncoder().encodeInto(normal, HEAPU8.subarray(out, out + room)).written;
  },

  packdot_is_visible: (code) => /[^\p{C}\p{Z}]/u.test(String.fromCodePoint(code)),

  // Sets bounds[i] wherever a match begins or ends at byte i.
  packdot_mark_matches__sig: "vpppp",
  packdot_mark_matches__deps: ["$textAt", "$lengthBytesUTF8", "$UTF8ToString"],
  packdot_mark_matches: (source, text, size, bounds) => {
    const string = textAt(text, size);
    let passed = 0;
    for (const match of string.matchAll(new RegExp(UTF8ToString(source), "gu"))) {
      for (const index of [match.index, match.index + match[0].length]) {
        bounds += lengthBytesUTF8(string.slice(passed, index));
        HEAPU8[bounds] = 1;
        passed = index;
      }
    }
  },
});
