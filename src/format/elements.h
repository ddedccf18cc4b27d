// Dense arrays of a run-time element type, at any byte address, and access to one element.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "format/codec.h"
#include "lowcast/dtype.h"

namespace lowcast {

template <class T>
T load_unaligned(const std::byte* data, int64_t index = 0) {
  T value;
  std::memcpy(&value, data + index * static_cast<int64_t>(sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store_unaligned(std::byte* data, int64_t index, T value) {
  std::memcpy(data + index * static_cast<int64_t>(sizeof(T)), &value, sizeof(T));
}

/// The format whose codes are the bytes of an 8-bit type of scales. Null for any other type.
constexpr const FormatRow* scale_format(DType dtype) {
  if (dtype == DType::Float8E8M0) return &row_of(Format::Float8E8M0FNU);
  return dtype == DType::Float8E4M3 ? &row_of(Format::Float8E4M3FN) : nullptr;
}

/// An input. Null `data` stands for an optional one that is absent.
struct Source {
  const std::byte* data = nullptr;
  DType dtype = DType::Float32;

  static Source of(const float* values) {
    return {reinterpret_cast<const std::byte*>(values), DType::Float32};
  }

  explicit constexpr operator bool() const { return data != nullptr; }
  Source operator+(int64_t count) const { return {data + count * size_of(dtype), dtype}; }

  /// The element as a float32.
  float operator[](int64_t index) const {
    switch (dtype) {
      case DType::Float32:
        return load_unaligned<float>(data, index);
      case DType::Float16:
        return kFloat16.decode(load_unaligned<uint16_t>(data, index));
      case DType::BFloat16:
        return float_from(uint32_t{load_unaligned<uint16_t>(data, index)} << 16);
      case DType::Float64:
        return static_cast<float>(load_unaligned<double>(data, index));
      case DType::Float8E8M0:
        return decode_e8m0(load_unaligned<uint8_t>(data, index));
      case DType::Float8E4M3:
        return row_of(Format::Float8E4M3FN).minifloat.decode(load_unaligned<uint8_t>(data, index));
      default:
        return static_cast<float>(integer(index));
    }
  }

  /// The element of an integer type, exactly.
  int64_t integer(int64_t index) const {
    switch (dtype) {
      case DType::Int8:
        return load_unaligned<int8_t>(data, index);
      case DType::UInt8:
        return load_unaligned<uint8_t>(data, index);
      case DType::Int32:
        return load_unaligned<int32_t>(data, index);
      default:
        return load_unaligned<int64_t>(data, index);
    }
  }
};

/// An output.
struct Sink {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;

  static Sink of(float* values) { return {reinterpret_cast<std::byte*>(values), DType::Float32}; }

  explicit constexpr operator bool() const { return data != nullptr; }
  Sink operator+(int64_t count) const { return {data + count * size_of(dtype), dtype}; }

  /// Rounds to nearest even. The type is Float32, Float16 or BFloat16.
  void store(int64_t index, float value) const {
    if (dtype == DType::Float32) return store_unaligned(data, index, value);
    const Minifloat& half = dtype == DType::Float16 ? kFloat16 : kBFloat16;
    const uint32_t code = half.encode(value, Rounding::Rint, /*saturate=*/false);
    store_unaligned(data, index, static_cast<uint16_t>(code));
  }
};

inline uint32_t load_code(const FormatRow& format, const std::byte* codes, int64_t index) {
  if (format.bits == 32) return load_unaligned<uint32_t>(codes, index);
  if (format.bits == 8) return load_unaligned<uint8_t>(codes, index);
  return (load_unaligned<uint8_t>(codes, index / 2) >> (index % 2 * 4)) & 0xF;
}

/// Packed codes are stored in order: an even one clears its neighbour.
inline void store_code(const FormatRow& format, std::byte* codes, int64_t index, uint32_t code) {
  if (format.bits == 32) {
    store_unaligned(codes, index, code);
  } else if (format.bits == 8) {
    codes[index] = static_cast<std::byte>(code);
  } else if (index % 2 == 0) {
    codes[index / 2] = static_cast<std::byte>(code & 0xF);
  } else {
    codes[index / 2] |= static_cast<std::byte>(code << 4);
  }
}

}  // namespace lowcast
