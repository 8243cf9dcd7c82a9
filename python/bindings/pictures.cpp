#include "pictures.h"

#include "packdot/edit.h"
#include "threads.h"

namespace packdot::python {
namespace {

void write_picture(const std::filesystem::path& path, nb::handle array,
                   const std::vector<std::pair<std::string, std::string>>& texts) {
  const Picture picture = picture_of(array);
  std::vector<PngText> chunks;
  for (const auto& [keyword, text] : texts) chunks.push_back({keyword, text});
  unattended([&] { write_png(path, picture, chunks); });
}

}  // namespace

Picture picture_of(nb::handle array) {
  Arrays arrays;
  const auto levels = arrays.span<uint8_t>("picture", array, {DType::U8});
  const auto [height, width, channels] = nb::cast<std::tuple<int, int, int>>(array.attr("shape"));
  return channels == 4 ? on_white(levels, {width, height})
                       : Picture{{width, height}, {levels.begin(), levels.end()}};
}

nb::object to_numpy(Picture picture) {
  return to_numpy(std::move(picture.rgb),
                  {static_cast<size_t>(picture.height), static_cast<size_t>(picture.width), 3});
}

void bind_pictures(nb::module_& module) {
  module.def("write_png", write_picture);
  module.def("read_picture", [](const std::filesystem::path& path) {
    return to_numpy(unattended([&] { return read_picture(path); }));
  });
  module.def("decode_picture", [](const nb::bytes& file) {
    const std::span bytes(static_cast<const std::byte*>(file.data()), file.size());
    return to_numpy(unattended([&] { return decode_picture(bytes); }));
  });
  nb::class_<Edit>(module, "Edit")
      .def(
          "__init__",
          [](Edit* self, std::optional<int> width, std::optional<int> height,
             std::optional<float> strength) {
            new (self) Edit({width, height, strength});
          },
          "width"_a.none(), "height"_a.none(), "strength"_a.none())
      .def("add",
           [](Edit& self, nb::handle array) {
             const Picture picture = picture_of(array);
             unattended([&] { self.add(picture); });
           })
      .def_prop_ro("size", [](const Edit& self) {
        return std::pair(self.size().width, self.size().height);
      });
}

}  // namespace packdot::python
