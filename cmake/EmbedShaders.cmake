# A script that writes the .wgsl files of FOLDER to OUTPUT, as the C++ of shader_files().
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*.wgsl)
set(entries "")
foreach(name IN LISTS names)
  file(READ ${FOLDER}/${name} text)
  string(APPEND entries "      {\"${name}\", R\"wgsl(${text})wgsl\"},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"backends/webgpu/preprocessor.h\"

std::span<const packdot::webgpu::ShaderFile> packdot::webgpu::shader_files() {
  static constexpr ShaderFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
