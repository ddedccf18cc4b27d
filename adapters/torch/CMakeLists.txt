# The extensions must match the user's torch, so the package ships their sources and compiles them
# on first use: see python/lowcast/_torch_base/extensions.py.
install(DIRECTORY ./ DESTINATION adapters/torch FILES_MATCHING PATTERN "*.cc" PATTERN "*.h")

if(NOT LOWCAST_BUILD_TESTS)
  return()
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_folder)
  return()
endif()

# Never built. It gives clang-tidy these files' flags, through compile_commands.json.
file(GLOB torch_sources CONFIGURE_DEPENDS ops/*.cc npu/*.cc)
add_library(lowcast_torch_lint OBJECT EXCLUDE_FROM_ALL ${torch_sources})
lowcast_set_warnings(lowcast_torch_lint)
target_compile_definitions(lowcast_torch_lint PRIVATE LOWCAST_TORCH_HAS_CUDA)
target_link_libraries(lowcast_torch_lint PRIVATE lowcast::lowcast)
target_include_directories(lowcast_torch_lint SYSTEM PRIVATE "${torch_folder}/include")
