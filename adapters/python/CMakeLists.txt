find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS arguments.cc arrays.cc calibrator.cc
                    fused.cc gpu.cc module.cc operators.cc products.cc)
lowcast_set_warnings(_core)
target_link_libraries(_core PRIVATE lowcast::lowcast)
set_target_properties(_core PROPERTIES INSTALL_RPATH "${LOWCAST_ORIGIN}/${CMAKE_INSTALL_LIBDIR}")
install(TARGETS _core LIBRARY DESTINATION .)
