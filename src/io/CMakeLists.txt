packdot_layer(io
  SOURCES
    checkpoint.cpp
    flux/bundle.cpp
    flux/parts.cpp
    flux/transformer_names.cpp
    flux/vae_names.cpp
    gguf_reader.cpp
    gguf_types.cpp
    gguf_writer.cpp
    hf_conversions.cpp hf_folder.cpp
    hf_generation.cpp
    hf_model_card.cpp
    hf_templates.cpp
    hf_store.cpp
    hf_tensors.cpp
    hf_tokenizer.cpp
    importance.cpp
    input_file.cpp
    inputs.cpp
    json.cpp
    json_file.cpp
    metadata.cpp
    mixes.cpp
    npy.cpp
    output_file.cpp
    quantize.cpp
    quantized/floats.cpp
    quantized/import.cpp
    quantized/integers.cpp
    quantized/module.cpp
    quantized/settings.cpp
    recipe.cpp
    safetensors.cpp
    sorted_columns.cpp
    tensor_scales.cpp
  USES packdot_families)

if(PACKDOT_HUB OR PACKDOT_COMMAND)
  add_subdirectory(hub)
endif()

if(PACKDOT_PNG OR PACKDOT_COMMAND)
  find_package(PNG 1.6 REQUIRED)
  packdot_layer(png SOURCES png.cpp USES packdot_io packdot_text PNG::PNG)
endif()
