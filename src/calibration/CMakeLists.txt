packdot_layer(calibration
  SOURCES calibrate.cpp chunk_pass.cpp feedback.cpp kv_search.cpp kv_sensitivity.cpp
    layer_rounder.cpp predictions.cpp products.cpp sensitivity.cpp
    size_search.cpp stage.cpp stage_ops.cpp subject.cpp token_weights.cpp
  USES packdot_models)
target_link_libraries(packdot_calibration PRIVATE Eigen3::Eigen)
target_compile_definitions(packdot_calibration PUBLIC EIGEN_DONT_PARALLELIZE EIGEN_MPL2_ONLY)
