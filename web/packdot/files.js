// Shows the files that a user picked to the core as a folder. None is read until the core asks.

/** What the core should open: a folder that was picked, one file, a GGUF file among others, or them all. */
function pathOf(part, files) {
  const [top, ...below] = files[0].name.split("/");
  const gguf = files.find(({ name }) => name.endsWith(".gguf"));
  if (below.length > 0 || files.length === 1) return `${part}/${top}`;
  return gguf ? `${part}/${gguf.name}` : part;
}

/** Takes a list of { name, data } for each part of a model, and returns the path of each. */
export function mountFiles(FS, parts) {
  const given = Object.entries(parts).filter(([, files]) => files.length > 0);
  const blobs = given.flatMap(([part, files]) =>
    files.map(({ name, data }) => ({ name: `${part}/${name}`, data })),
  );
  FS.mkdir("/files");
  FS.mount(FS.filesystems.WORKERFS, { blobs }, "/files");
  FS.chdir("/files");
  return Object.fromEntries(given.map(([part, files]) => [part, pathOf(part, files)]));
}
