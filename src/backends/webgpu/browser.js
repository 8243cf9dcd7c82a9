// The half of browser.cpp that needs promises. Handles are those of Emscripten's webgpu.h.
addToLibrary({
  $Gpu__deps: ["$WebGPU"],
  $Gpu: {
    adapter: async () => navigator.gpu?.requestAdapter({ powerPreference: "high-performance" }),
    device: (handle) => WebGPU.mgrDevice.get(handle),
    state: (handle) => WebGPU.mgrDevice.objects[handle],
    // Later failures follow from the first.
    fail(state, message) {
      state.failure ??= message.trim().replace(/\s*\n\s*/g, " ");
    },
  },

  packdot_gpu_describe__async: true,
  packdot_gpu_describe__sig: "p",
  packdot_gpu_describe__deps: ["$Gpu", "$stringToNewUTF8"],
  packdot_gpu_describe: async () => {
    const info = (await Gpu.adapter())?.info;
    if (!info) return 0;
    const name = info.description || `${info.vendor} ${info.architecture}`.trim();
    return stringToNewUTF8(name || "the browser's GPU");
  },

  packdot_gpu_open__async: true,
  packdot_gpu_open__deps: ["$Gpu"],
  packdot_gpu_open: async (baseline) => {
    const adapter = await Gpu.adapter();
    if (!adapter) return 0;
    const limits = [
      "maxBufferSize",
      "maxStorageBufferBindingSize",
      "maxStorageBuffersPerShaderStage",
      "maxComputeWorkgroupStorageSize",
    ];
    const best = {
      requiredFeatures: ["subgroups"].filter((name) => adapter.features.has(name)),
      requiredLimits: Object.fromEntries(limits.map((name) => [name, adapter.limits[name]])),
    };
    const device = await adapter.requestDevice(baseline ? {} : best).catch(() => null);
    if (!device) return 0;
    const software = adapter.info?.isFallbackAdapter ?? false;
    const state = { queueId: WebGPU.mgrQueue.create(device.queue), software };
    device.lost.then((info) => Gpu.fail(state, `the device was lost: ${info.message}`));
    device.onuncapturederror = (event) => Gpu.fail(state, event.error.message);
    return WebGPU.mgrDevice.create(device, state);
  },

  packdot_gpu_close__deps: ["$Gpu"],
  packdot_gpu_close: (device) => {
    Gpu.device(device).destroy();
    WebGPU.mgrDevice.release(device);
  },

  packdot_gpu_limit__sig: "dpp",
  packdot_gpu_limit__deps: ["$Gpu", "$UTF8ToString"],
  packdot_gpu_limit: (device, name) => Gpu.device(device).limits[UTF8ToString(name)],

  packdot_gpu_has_subgroups__deps: ["$Gpu"],
  packdot_gpu_has_subgroups: (device) => Gpu.device(device).features.has("subgroups"),

  packdot_gpu_is_software__deps: ["$Gpu"],
  packdot_gpu_is_software: (device) => Gpu.state(device).software,

  packdot_gpu_compile__async: true,
  packdot_gpu_compile__sig: "pppp",
  packdot_gpu_compile__deps: ["$Gpu", "$UTF8ToString"],
  packdot_gpu_compile: async (device, source, layout) => {
    const module = Gpu.device(device).createShaderModule({ code: UTF8ToString(source) });
    try {
      const pipeline = await Gpu.device(device).createComputePipelineAsync({
        layout: WebGPU.mgrPipelineLayout.get(layout) ?? "auto",
        compute: { module, entryPoint: "main" },
      });
      return WebGPU.mgrComputePipeline.create(pipeline);
    } catch (error) {
      Gpu.fail(Gpu.state(device), `cannot compile a kernel: ${error.message}`);
      return 0;
    }
  },

  packdot_gpu_create_buffer__async: true,
  packdot_gpu_create_buffer__deps: ["$Gpu"],
  packdot_gpu_create_buffer: async (handle, size, usage) => {
    const device = Gpu.device(handle);
    device.pushErrorScope("out-of-memory");
    const buffer = device.createBuffer({ size, usage });
    return (await device.popErrorScope()) ? 0 : WebGPU.mgrBuffer.create(buffer);
  },

  packdot_gpu_read__async: true,
  packdot_gpu_read__sig: "vppppp",
  packdot_gpu_read__deps: ["$Gpu"],
  packdot_gpu_read: async (device, handle, offset, to, size) => {
    const buffer = WebGPU.mgrBuffer.get(handle);
    // A mapping starts at a multiple of 8 and has a multiple of 4 bytes.
    const skipped = offset % 8;
    const range = [offset - skipped, 4 * Math.ceil((skipped + size) / 4)];
    try {
      await buffer.mapAsync(GPUMapMode.READ, ...range);
      HEAPU8.set(new Uint8Array(buffer.getMappedRange(...range), skipped, size), to);
      buffer.unmap();
    } catch (error) {
      Gpu.fail(Gpu.state(device), `cannot read from the device: ${error.message}`);
    }
  },

  packdot_gpu_wait__async: true,
  packdot_gpu_wait__deps: ["$Gpu"],
  packdot_gpu_wait: async (device) => {
    const lost = (error) => Gpu.fail(Gpu.state(device), `the device was lost: ${error.message}`);
    await Gpu.device(device).queue.onSubmittedWorkDone().catch(lost);
  },

  packdot_gpu_failure__sig: "pp",
  packdot_gpu_failure__deps: ["$Gpu", "$stringToNewUTF8"],
  packdot_gpu_failure: (device) => {
    const { failure } = Gpu.state(device);
    return failure ? stringToNewUTF8(failure) : 0;
  },
});
