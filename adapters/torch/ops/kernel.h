// Registers a function as an operator's kernel.
#pragma once

#include <torch/library.h>

#include <new>

#include "lowcast/error.h"

namespace lowcast::pytorch {

/// A kernel whose errors reach Python as the right kind.
template <auto Kernel>
struct Translated;

template <class Result, class... Parameters, Result (*Kernel)(Parameters...)>
struct Translated<Kernel> {
  static Result call(Parameters... parameters) {
    try {
      return Kernel(parameters...);
    } catch (const DTypeError& error) {
      C10_THROW_ERROR(TypeError, error.what());
    } catch (const Error& error) {
      C10_THROW_ERROR(ValueError, error.what());
    } catch (const std::bad_alloc&) {
      C10_THROW_ERROR(OutOfMemoryError, "lowcast: out of memory on the CPU");
    }
  }
};

template <auto Kernel>
void implement_on(c10::DispatchKey device, torch::Library& library, const char* name) {
  library.impl(name, torch::dispatch(device, &Translated<Kernel>::call));
}

template <auto Kernel>
void implement(torch::Library& library, const char* name) {
  implement_on<Kernel>(c10::DispatchKey::CPU, library, name);
  implement_on<Kernel>(c10::DispatchKey::CUDA, library, name);
}

}  // namespace lowcast::pytorch
