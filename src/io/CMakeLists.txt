packdot_layer(io
  SOURCES
    adapter/merge.cpp
    adapter/read.cpp
    adapter/targets.cpp
    checkpoint.cpp
    flux/bundle.cpp
    flux/lora.cpp
    flux/parts.cpp
    flux/single_file.cpp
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
    lora_file.cpp
    metadata.cpp
    mixes.cpp
    npy.cpp
    output_file.cpp
    picture.cpp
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

if(PACKDOT_PNG OR PACKDOT_COMMAND OR PACKDOT_FUZZ)
  find_package(PNG 1.6.32 REQUIRED)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(pictures REQUIRED IMPORTED_TARGET GLOBAL libjpeg lcms2 libexif)
  packdot_layer(png
    SOURCES pictures/jpeg_reader.cpp pictures/png_reader.cpp pictures/png_writer.cpp
            pictures/read_picture.cpp
    USES packdot_io packdot_text PNG::PNG PkgConfig::pictures)
endif()
