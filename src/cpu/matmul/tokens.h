// x as the kernels read it: cut into runs, and with the tokens of a tile side by side.
#pragma once

#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include "cpu/matmul/kernels.h"
#include "cpu/runtime.h"
#include "cpu/scratch.h"

namespace lowcast::cpu::matmul {

std::pmr::vector<Run> runs_of(const PackedShape& weight, int64_t run_length,
                              std::pmr::memory_resource* memory);

/// Tokens that have the same weight, and the tiles that they are cut into.
struct Band {
  Span tokens;
  int64_t most_in_tile;
  int64_t group;

  template <class Visit>
  void for_each_tile(Visit visit) const {
    for (int64_t at = tokens.begin; at < tokens.end;) {
      const int64_t size = tile_size(tokens.end - at, most_in_tile);
      visit(Span{at, at + size});
      at += size;
    }
  }
};

/// Cuts tokens into bands of nearly equal size.
void add_bands(Span tokens, int64_t most_in_tile, int64_t group, std::pmr::vector<Band>& bands);

struct TokenSource {
  Source x;
  int64_t tokens;
  int64_t columns;
  Source block_scale{};
  float unit = 1;
  bool has_zero_points = false;
};

class ArrangedTokens {
 public:
  /// With no `arrangement`, x is arranged for float sums.
  ArrangedTokens(const Runtime& runtime, const TokenSource& source, std::span<const Run> runs,
                 std::span<const Band> bands, const std::optional<Arrangement>& arrangement);

  /// Points a tile at these tokens, from its first run on.
  void select(Span tokens, Tile& tile) const {
    tile.x = bytes_.data() + tokens.begin * token_bytes_ +
             tokens.size() * bytes_before(tile.first_run, runs_[tile.first_run].steps_before);
    tile.tokens = tokens.size();
    tile.leftovers = leftovers_.data() + tokens.begin * leftovers_pitch_;
    tile.leftovers_pitch = leftovers_pitch_;
  }

  /// False if the token holds a NaN or an Inf that float sums might not turn into NaN.
  bool is_ordinary(int64_t token) const { return arrangement_ || is_finite_[token]; }

 private:
  int64_t bytes_before(int64_t runs, int64_t steps) const {
    return arrangement_ ? (runs * arrangement_->steps_together + steps) * kStepColumns
                        : steps * kStepColumns * int64_t{sizeof(float)};
  }

  void arrange_codes(Span tile, int64_t token) const;
  void arrange_floats(const Kernels& kernels, Span tile, int64_t token) const;

  TokenSource source_;
  std::span<const Run> runs_;
  std::optional<Arrangement> arrangement_;
  int64_t token_bytes_ = 0;
  int64_t leftovers_pitch_ = 0;
  Scratch<std::byte> bytes_;
  Scratch<Leftover> leftovers_;
  Scratch<bool> is_finite_;
};

/// The longest run for float sums.
inline constexpr int64_t kLongestFloatRun = 256;

/// Calls `body(band, panels)` for each band and each strip of the weight, on threads.
template <class Body>
void for_each_strip(const Runtime& runtime, std::span<const Band> bands, int64_t rows,
                    int64_t columns, const Body& body) {
  const int64_t panels = ceil_div(rows, kPanelRows);
  // Reading a weight takes as long as three more tokens would. Eight products take as long as an
  // element does in other operators.
  const int64_t passes = bands.back().tokens.end + 3 * std::ssize(bands);
  const int64_t work = std::min(rows * columns, INT64_MAX / passes) * passes / 8;
  const int64_t threads = runtime.executor->concurrency();
  int64_t parts = std::min(runtime.parts_for(work), std::ssize(bands) * panels);
  if (threads > 1 && parts > threads) parts -= parts % threads;
  runtime.for_each_part(parts, [&](int64_t part) {
    const Span units = Span{0, std::ssize(bands) * panels}.piece(part, parts);
    for (int64_t at = units.begin; at < units.end;) {
      const int64_t first = at % panels;
      const int64_t count = std::min({kStripRows / kPanelRows, panels - first, units.end - at});
      body(bands[at / panels], Span{first, first + count});
      at += count;
    }
  });
}

}  // namespace lowcast::cpu::matmul
