// Attention with heads of over 256, and with a cache whose values are its keys.
#include <gtest/gtest.h>

#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(WideHeadsOp);

TEST_P(WideHeadsOp, FewQueriesAndMany) {
  const std::vector<AttentionCase> cases = {
      {.size = 512, .padding = 2, .out = BF16},
      {.heads = 3,
       .kv_heads = 1,
       .size = 576,
       .page_tokens = 32,
       .in = BF16,
       .placing = Strided,
       .bad_pages = true},
      {.heads = 3, .kv_heads = 1, .size = 320, .page_tokens = 128, .out = F16, .causal = false},
      {.heads = 2, .kv_heads = 1, .size = 520, .ragged = true, .offsets = {70, 0, 3}},
      {.heads = 2,
       .kv_heads = 1,
       .size = 512,
       .table_pages = 2,
       .sinks = true},  // too short to be split
      {.heads = 2, .kv_heads = 1, .size = 576, .sinks = true},
      {.heads = 2, .kv_heads = 1, .size = 512, .window = 37},
      {.heads = 2, .kv_heads = 1, .size = 576, .window = 130, .latent = true},
      {.heads = 2, .kv_heads = 1, .size = 264, .q_size = 150, .latent = true}};
  for (AttentionCase test : cases) {
    for (const auto& sequences :
         {std::vector<Span>{{1, 200}, {1, 0}, {2, 33}}, {{37, 165}, {18, 15}, {1, 64}}}) {
      test.sequences = sequences;
      expect_attention(device(), test);
    }
  }
}

TEST_P(WideHeadsOp, TwentyHeadsOnOneLatent) {
  for (const auto& sequences : {std::vector<Span>{{1, 130}, {1, 1}, {1, 32}}, {{7, 100}}}) {
    expect_attention(device(), {.sequences = sequences,
                                .heads = 20,
                                .kv_heads = 1,
                                .size = 576,
                                .out = BF16,
                                .scale = 0.0625F,
                                .latent = true});
  }
}

/// Several tiles of queries, whose keys go round a kernel's buffers several times.
TEST_P(WideHeadsOp, Prompts) {
  for (const int size : {512, 576}) {
    expect_attention(device(), {.sequences = {{70, 330}, {3, 70}},
                                .heads = 4,
                                .kv_heads = 2,
                                .size = size,
                                .out = BF16,
                                .bad_pages = true});
  }
}

/// A GPU splits these over 32 ways.
TEST_P(WideHeadsOp, LongCaches) {
  expect_attention(
      device(), {.sequences = {{1, 4300}}, .heads = 2, .kv_heads = 1, .size = 576, .latent = true});
  expect_attention(device(), {.sequences = {{1, 1100}},
                              .heads = 2,
                              .kv_heads = 1,
                              .size = 512,
                              .table_pages = 300,
                              .sinks = true});
}

TEST_P(WideHeadsOp, CompressedPages) {
  const std::pair<const char*, const char*> formats[] = {
      {"affine4:g64:per-channel", "affine4:g64"}, {"affine8", "int8"},      {"turbo3", "affine2"},
      {"affine3:per-channel", "turbo3"},          {"lut4", "affine3:g128"}, {"project:dct", "f16"}};
  int turn = 0;
  for (const auto& [keys, values] : formats) {
    for (const int size : {512, 576}) {
      for (const Span span : {Span{1, 330}, {12, 200}}) {
        ++turn;
        expect_attention(device(), {.sequences = {span},
                                    .heads = 3,
                                    .kv_heads = 1,
                                    .size = size,
                                    .key_format = keys,
                                    .value_format = values,
                                    .exact_pages = turn % 5 == 0 ? 1 : 0,
                                    .window = turn % 7 == 0 ? 150 : 0,
                                    .sinks = turn % 3 == 0,
                                    .latent = size == 576});
      }
    }
  }
}

TEST_P(WideHeadsOp, WhatCudaLacks) {
  const std::vector<AttentionCase> cases = {
      {.size = 512, .selected = 2},
      {.size = 576, .mask = true},
      {.size = 512, .cache_type = BF16},
      {.size = 576, .cache_type = U8, .coding = KvCoding::Nvfp4},
      {.size = 512, .page_tokens = 16},
      {.size = 512, .placing = Misaligned},
      {.size = 259},
      {.size = 320, .key_format = "affine4"}};
  for (AttentionCase test : cases) {
    test.sequences = {{9, 140}, {1, 5}};
    test.heads = 2;
    test.kv_heads = 1;
    test.cuda_refusal = "for heads of over 256, cuda";
    expect_attention(device(), test);
  }
}

TEST_P(WideHeadsOp, NarrowHeadsMayBeLatentToo) {
  for (const auto& sequences : {kDecode, {{70, 150}}})
    expect_attention(device(), {.sequences = sequences, .size = 128, .latent = true});
}

}  // namespace
}  // namespace packdot
