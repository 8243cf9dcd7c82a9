packdot_layer(formats
  SOURCES catalog.cpp fp4.cpp group_rounder.cpp groups.cpp planar.cpp quantize.cpp random.cpp rounding.cpp search.cpp
          slices.cpp tensor_scale.cpp unpack.cpp
          kv/decode.cpp kv/encode.cpp kv/encode_low_rank.cpp kv/encode_lut.cpp kv/encode_scaled.cpp
          kv/layout.cpp kv/names.cpp kv/page.cpp kv/page_arrays.cpp kv/page_encode.cpp
          kv/policy.cpp kv/statistics.cpp kv/svd.cpp kv/transforms.cpp
  USES packdot_core)
# Fused multiply-adds would change the quantisers' bytes. Nothing reads the exception flags, and
# saying so lets loops with comparisons be vectorised.
target_compile_options(packdot_formats PRIVATE -ffp-contract=off -fno-trapping-math)

target_link_libraries(packdot_formats PRIVATE Eigen3::Eigen)
# The callers' threads already have a page each. The definitions also keep this file out of the
# layer's one unit, which would otherwise compile Eigen for every change.
set_property(SOURCE kv/svd.cpp PROPERTY COMPILE_DEFINITIONS EIGEN_DONT_PARALLELIZE EIGEN_MPL2_ONLY)
