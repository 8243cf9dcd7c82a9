packdot_layer(models
  SOURCES
    decoder.cpp
    decoder_settings.cpp
    decoder_weights.cpp
    evaluation.cpp
    generate.cpp
    language_model.cpp
  USES packdot_io packdot_runtime packdot_text)
