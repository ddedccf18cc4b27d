// Walks a block-scaled tensor in runs that one kernel call can serve.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <type_traits>

#include "cpu/off_stack.h"
#include "cpu/runtime.h"
#include "task/codec.h"

namespace lowcast::cpu {

/// The same grid with as few axes as possible, and at least one. Longer runs come of it.
BlockGrid collapse(const BlockGrid& grid);

/// Follows an element's scale index through a grid, with no division from one block to the next.
class BlockCursor {
 public:
  BlockCursor(const BlockGrid& grid, int64_t element);

  int64_t scale_index() const { return scale_index_; }

  int64_t left_in_row() const { return grid_.shape[last_] - position_[last_]; }
  bool at_block_start() const { return phase_[last_] == 0; }

  /// How far the run goes: to the end of the block, or of the row if each element is a block.
  int64_t run_length() const {
    if (grid_.block[last_] == 1) return left_in_row();
    return std::min(left_in_row(), grid_.block[last_] - phase_[last_]);
  }

  /// Moves on by at most `left_in_row()`.
  void advance(int64_t count) {
    for (int axis = last_; axis >= 0; --axis, count = 1) {
      position_[axis] += count;
      if (position_[axis] == grid_.shape[axis]) {
        scale_index_ -= blocks_[axis] * grid_.scale_strides[axis];
        position_[axis] = phase_[axis] = blocks_[axis] = 0;
        continue;
      }
      phase_[axis] += count;
      if (phase_[axis] >= grid_.block[axis]) {
        const int64_t block = grid_.block[axis];
        const int64_t passed =
            block == 1 ? count : (phase_[axis] == block ? 1 : phase_[axis] / block);
        phase_[axis] -= passed * block;
        blocks_[axis] += passed;
        scale_index_ += passed * grid_.scale_strides[axis];
      }
      return;
    }
  }

 private:
  const BlockGrid& grid_;
  int last_;
  // Along each axis, position = blocks * block + phase.
  std::array<int64_t, kMaxRank> position_{};
  std::array<int64_t, kMaxRank> blocks_{};
  std::array<int64_t, kMaxRank> phase_{};
  int64_t scale_index_ = 0;
};

/// One for each thread. ZeroPoint is the type in which the kernel wants zero points.
template <class ZeroPoint>
class BlockWalker {
 public:
  BlockWalker(const Kernels& kernels, const FormatRow& format)
      : kernels_(kernels), packed_(format.packed()) {}
  BlockWalker(const Kernels& kernels, const BlockScales& scales, const FormatRow& format)
      : BlockWalker(kernels, format) {
    reset(scales);
  }

  void reset(const BlockScales& scales) {
    grid_ = collapse(scales.grid);
    scale_ = scales.scale;
    zero_point_ = scales.zero_point;
    global_scale_ = scales.global_scale;
    const int64_t row = grid_.shape.back();
    const int64_t block = grid_.block.back();
    step_ = grid_.scale_strides.back();
    run_bits_ = std::countr_zero(static_cast<uint64_t>(block));

    const bool kernels_take_blocks = block == int64_t{1} << run_bits_ && block >= kShortRun &&
                                     block <= kLongestRun && block < row;
    in_place_ = step_ == 1 && (block == 1 || kernels_take_blocks);
    const int64_t run = in_place_ ? row : block;
    gathers_ = run < (block == 1 ? kShortArray : kShortBlock) ||
               (packed_ && (run % 2 != 0 || row % 2 != 0));
  }

  /// Whether runs begin at multiples of `unit`, which divides a tile, if their span does.
  bool keeps_alignment(int64_t unit) const {
    return !scale_ || gathers_ || grid_.block.back() == grid_.size() ||
           (grid_.shape.back() % unit == 0 && (in_place_ || grid_.block.back() % unit == 0));
  }

  /// Calls `visit(run, scale, zero_point)` for consecutive runs that make up `span`.
  template <class Visit>
  void for_each_run(Span span, Visit visit) {
    if (!scale_) return visit(span, Operand<float>{1}, Operand<ZeroPoint>{0});
    BlockCursor cursor(grid_, span.begin);
    for (int64_t at = span.begin; at < span.end;) {
      const int64_t left = span.end - at;
      const int64_t count =
          gathers_ ? gather(cursor, std::min(left, kTile)) : take_run(cursor, left);
      visit(Span{at, at + count}, run_scale_, run_zero_point_);
      at += count;
    }
  }

 private:
  // Below these lengths, writing out the parameters costs less than a kernel call for each run.
  static constexpr int64_t kShortBlock = 256;
  static constexpr int64_t kShortArray = 64;
  static constexpr int64_t kArrayLength = 2 * kTile;

  template <class T>
  static T read(Source values, int64_t index) {
    if constexpr (std::is_same_v<T, float>) return values[index];
    return load_unaligned<T>(values.data, index);
  }

  /// A run with one value of each parameter, or with arrays of them as they lie. Returns its
  /// length.
  int64_t take_run(BlockCursor& cursor, int64_t left) {
    const int64_t index = cursor.scale_index();
    int64_t count = 0;
    if (in_place_ && cursor.at_block_start()) {
      count = std::min({left, cursor.left_in_row(), kArrayLength << run_bits_});
      if (run_bits_ > 0) count -= count % std::min(grid_.block.back(), kLeastRun);
    }
    if (count > 0) {
      const int64_t blocks = ((count - 1) >> run_bits_) + 1;
      run_scale_ = scale_array(scale_ + index, blocks);
      if (zero_point_) run_zero_point_ = array(zero_point_ + index, blocks, zero_points_->data());
    } else {
      count = std::min(left, cursor.run_length());
      run_scale_ = {scale_[index] * global_scale_};
      if (zero_point_) run_zero_point_ = {read<ZeroPoint>(zero_point_, index)};
    }
    cursor.advance(count);
    return count;
  }

  template <class T>
  Operand<T> array(Source values, int64_t count, T* buffer) const {
    if constexpr (std::is_same_v<T, float>) values = as_float32(kernels_, values, count, buffer);
    return {.each = values.data, .run_bits = run_bits_};
  }

  Operand<float> scale_array(Source scales, int64_t count) const {
    if (global_scale_ == 1) return array(scales, count, scales_->data());
    const Rescaling product{.enabled = true, .scale = {global_scale_}};
    const Sink out = Sink::of(scales_->data());
    if (const FormatRow* format = scale_format(scales.dtype)) {
      kernels_.decode(scales.data, count, *format, product, /*stream=*/false, out);
    } else {
      kernels_.convert(scales, count, product, /*stream=*/false, out);
    }
    return {.each = out.data, .run_bits = run_bits_};
  }

  /// Many short runs, with their parameters written out for each element.
  int64_t gather(BlockCursor& cursor, int64_t count) {
    for (int64_t at = 0; at < count;) {
      const int64_t run = std::min(count - at, cursor.run_length());
      const int64_t index = cursor.scale_index();
      spread(scale_ + index, run, scales_->data() + at);
      if (zero_point_) spread(zero_point_ + index, run, zero_points_->data() + at);
      cursor.advance(run);
      at += run;
    }
    if (global_scale_ != 1) {
      for (float& scale : std::span(*scales_).first(count)) scale *= global_scale_;
    }
    run_scale_ = Operand<float>::per_element(scales_->data());
    if (zero_point_) run_zero_point_ = Operand<ZeroPoint>::per_element(zero_points_->data());
    return count;
  }

  template <class T>
  void spread(Source values, int64_t count, T* to) const {
    if (grid_.block.back() > 1) {
      std::fill_n(to, count, read<T>(values, 0));
      return;
    }
    for (int64_t i = 0; i < count; ++i) to[i] = read<T>(values, i * step_);
  }

  const Kernels& kernels_;
  bool packed_;
  BlockGrid grid_;
  Source scale_;
  Source zero_point_;
  float global_scale_ = 1;
  int64_t step_ = 0;  ///< From one block's scale to the next one's, along a row.
  int run_bits_ = 0;
  bool in_place_ = false;  ///< Whether kernels can read a row's parameters as an array.
  bool gathers_ = false;
  Operand<float> run_scale_{1};
  Operand<ZeroPoint> run_zero_point_{0};
  OffStackArray<float, kArrayLength> scales_;
  OffStackArray<ZeroPoint, kArrayLength> zero_points_;
};

}  // namespace lowcast::cpu
