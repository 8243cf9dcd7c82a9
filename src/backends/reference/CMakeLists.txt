packdot_layer(reference
  SOURCES attention.cpp backend.cpp delta_net.cpp elementwise.cpp experts.cpp float_index.cpp
          image.cpp indexer.cpp linear.cpp lora.cpp pages.cpp residual.cpp rope.cpp sample.cpp
          shortlist.cpp
  USES packdot_ops)
set_source_files_properties(sample.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
