#include <sys/stat.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "io/json_file.h"
#include "io/scratch.h"
#include "packdot/json.h"
#include "packdot/metadata.h"
#include "packdot/npy.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using Files = ScratchTest;

TEST(Json, ReadsValuesOfEachKindAndRefusesOthersByPath) {
  const std::string text = R"({"n": 3, "x": 0.50, "s": "t\n", "l": ["u", {"b": true}], "z": null})";
  const Json inner = Json(R"({"a": )" + text + "}", "it")["a"];
  EXPECT_EQ(inner.dump(), text);
  EXPECT_EQ(inner["n"].as<int>(), 3);
  EXPECT_EQ(inner["x"].as<double>(), 0.5);
  EXPECT_TRUE(inner["s"] && !inner["z"] && !inner["z"]["deeper"] && !inner["absent"].maybe<int>());
  EXPECT_EQ(inner["s"].as<std::vector<std::string>>(), std::vector<std::string>{"t\n"});
  EXPECT_TRUE(inner["l"].items()[1]["b"].as<bool>());
  EXPECT_TRUE(refuses([&] { inner["x"].integer(1); }, "a.x must be a whole number from 1"));
  EXPECT_TRUE(refuses([&] { inner["l"].items()[1]["b"].text(); }, "a.l[1].b must be a string"));
  EXPECT_TRUE(refuses([&] { inner["y"]["w"].text(); }, "a.y.w is missing"));
  EXPECT_TRUE(refuses([] { Json("[]", "the request")["a"]; }, "the request must be an object"));
  EXPECT_TRUE(refuses([] { Json("[NaN]", "the request"); }, "the request is not valid JSON"));
  EXPECT_FALSE(Json::parse(std::string("1\0x", 3)));
}

TEST(Json, KeepsWholeNumbersExact) {
  EXPECT_EQ(Json("9007199254740993", "it").as<int64_t>(), 9007199254740993);
  EXPECT_EQ(Json("18446744073709551615", "it").as<uint64_t>(), UINT64_MAX);
  EXPECT_EQ(Json("-1", "it").as<uint64_t>(), UINT64_MAX);
  EXPECT_EQ(Json("1e3", "it").as<int>(), 1000);
  EXPECT_TRUE(refuses([] { Json("1e30", "it").as<int64_t>(); }, "must be a whole number"));
}

TEST(Metadata, NumbersMayBeStoredInAnyTypeThatHoldsThem) {
  Metadata metadata;
  for (const Metadata::Value& value : std::vector<Metadata::Value>{
           uint8_t{7}, int16_t{7}, uint64_t{7}, 7.0F, 7.0, std::vector<int32_t>{7, 7, 7}}) {
    metadata.set("n", value);
    EXPECT_EQ(metadata.integer("n"), 7);
    EXPECT_EQ(metadata.real("n"), 7.0);
  }
  EXPECT_EQ(metadata.entries().size(), 1);
  EXPECT_EQ(metadata.reals("n"), std::vector<float>(3, 7));
  metadata.erase("n");
  EXPECT_EQ(metadata.integer("n"), std::nullopt);
}

TEST(Metadata, RefusesAnotherKindOfValue) {
  Metadata metadata;
  for (const Metadata::Value& value :
       std::vector<Metadata::Value>{7.5, 1e30F, NAN, UINT64_MAX, true, std::string("7"),
                                    std::vector<int32_t>{7, 8}, std::vector<int32_t>{}}) {
    metadata.set("n", value);
    EXPECT_TRUE(refuses([&] { metadata.integer("n"); }, "key n"));
  }
  EXPECT_TRUE(refuses([&] { metadata.text("n"); }, "a string"));
  EXPECT_TRUE(refuses([&] { metadata.texts("n"); }, "array of strings"));
  EXPECT_TRUE(refuses([&] { metadata.boolean("n"); }, "true or false"));
}

TEST_F(Files, OutputAppearsOnlyWhenCommitted) {
  write("out", "old");
  {
    OutputFile file(folder_ / "out");
    file.write(std::as_bytes(std::span("new", 3)));
    EXPECT_EQ(read("out"), "old");
  }
  EXPECT_EQ(read("out"), "old");
  write("out", "new");
  EXPECT_EQ(read("out"), "new");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Files, OutputFollowsALinkAndSparesSpecialFiles) {
  std::filesystem::create_symlink(write("target", "old"), folder_ / "link");
  write("link", "new");
  EXPECT_EQ(read("target"), "new");
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(refuses([&] { write("pipe", ""); }, "not a regular file"));
  EXPECT_TRUE(refuses([&] { write("absent/out", ""); }, "No such file"));
}

TEST_F(Files, NpyHasAnAlignedHeaderAndThenTheValues) {
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};
  write_npy(folder_ / "a.npy", values, {2, 3});
  const std::string bytes = read("a.npy");
  EXPECT_EQ(bytes.substr(0, 10), std::string("\x93NUMPY\1\0\x76\0", 10));
  EXPECT_NE(bytes.find("'shape': (2, 3, )}"), std::string::npos);
  EXPECT_EQ(bytes.substr(128), as_text(std::as_bytes(std::span(values))));
  EXPECT_TRUE(refuses([&] { write_npy(folder_ / "a.npy", values, {7}); }, "6 values"));
}

TEST_F(Files, JsonMayHaveAMarkAndBracketsInStrings) {
  const std::string brackets(100, '[');
  const auto path = write("a.json", "\xEF\xBB\xBF{\r\n\"a\": \"\\\"" + brackets + "\"}\r\n");
  EXPECT_EQ(read_json_file(path)["a"].get<std::string>(), '"' + brackets);
}

TEST_F(Files, BadJsonIsRefusedByName) {
  for (const auto& [text, cause] :
       std::vector<std::pair<std::string, std::string>>{{"", "is empty"},
                                                        {"{\"a\": 1", "is truncated"},
                                                        {"{a: 1}", "is not valid JSON"},
                                                        {"{\"a\": 1e999}", "holds a number"},
                                                        {"[]", "does not hold a JSON object"},
                                                        {std::string(100, '['), "nests deeper"}}) {
    const auto path = write("a.json", text);
    EXPECT_TRUE(refuses([&] { read_json_file(path); }, "a.json " + cause));
  }
}

TEST_F(Files, NpyComesBackAndABrokenOneIsRefused) {
  const std::vector<float> values = {1, 2, 3, 4, 5, -6};
  write_npy(folder_ / "a.npy", values, {2, 1, 3});
  const NpyArray array = read_npy(folder_ / "a.npy");
  EXPECT_EQ(array.values, values);
  EXPECT_EQ(array.shape, (std::vector<int64_t>{2, 1, 3}));

  const std::string whole = read("a.npy");
  const auto refused = [&](const std::string& bytes, std::string_view cause) {
    return refuses([&] { read_npy(write("b.npy", bytes)); }, cause);
  };
  const auto with = [&](std::string_view from, std::string_view to) {
    return std::string(whole).replace(whole.find(from), from.size(), to);
  };
  for (size_t size = 1; size < whole.size(); ++size)
    EXPECT_TRUE(refused(whole.substr(0, size), "b.npy"));
  EXPECT_TRUE(refused(with("<f4", ">f4"), "not little-endian floats"));
  EXPECT_TRUE(refused(with("shape", "shope"), "its header has no shape"));
  EXPECT_TRUE(refused(with("2, 1", "2, x"), "its shape is malformed"));
  EXPECT_TRUE(refused(with("2, 1", "2,-1"), "overflows"));
  EXPECT_TRUE(refused(with("2, 1", "2, 2"), "it has 24 bytes of data, but its shape needs 48"));
}

}  // namespace
}  // namespace packdot
