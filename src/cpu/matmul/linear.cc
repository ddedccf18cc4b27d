// A band of tokens passes over a strip of the weight, some runs at a time. Those runs of one panel
// stay in the cache for all the band's tiles, and those of the band for all the strip's panels.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/matmul/tokens.h"
#include "cpu/off_stack.h"

namespace lowcast::cpu {
namespace {

using namespace matmul;

/// The columns of a panel that several tiles share: 16 KiB of 4-bit codes, or of floats.
constexpr int64_t kSharedSteps = 2048 / kStepColumns;
constexpr int64_t kExpandedSteps = kLongestFloatRun / kStepColumns;

/// Shorter panels are read faster one after the other, as one stream.
constexpr int64_t kLeastStream = 16 << 10;

/// AMX takes as long for one token as for 16.
constexpr int64_t kLeastAmxTokens = 3;
constexpr int64_t kLeastAmxTokensInBlocks = 9;

struct Room {
  alignas(kCacheLine) std::array<float, kBandTokens * kStripRows> totals;
  alignas(kCacheLine) std::array<float, kMostPanels * kScalesOfPanel> scales;
  alignas(kCacheLine) std::array<float, kMostPanels * kScalesOfPanel> zero_points;
  alignas(kCacheLine) std::array<float, kExpandedSteps * kStepColumns * kPanelRows> expanded;
};

/// What is the same for all the strips of a task.
class Product {
 public:
  Product(const Runtime& runtime, const LinearTask& task)
      : rows_(*runtime.kernels),
        task_(task),
        layout_(task.layout),
        kernels_(kernels_beside(rows_)),
        has_zero_points_(layout_.zero_points != ZeroPoints::None),
        is_integer_(task.has_integer_sums()),
        integers_(is_integer_ ? find_integers() : IntegerKernels{}),
        floats_(kernels_.floats(layout_.format, has_zero_points_)),
        runs_(
            runs_of(layout_, is_integer_ ? task.run_length() : kLongestFloatRun, runtime.scratch)),
        bands_(find_bands(runtime.scratch)),
        x_(runtime,
           {task.x, task.tokens, layout_.columns, task.block_scale, task.unit(), has_zero_points_},
           runs_, bands_, is_integer_ ? std::optional(integers_.arrangement) : std::nullopt) {}

  std::span<const Band> bands() const { return bands_; }

  void multiply(const Band& band, Span panels) const {
    const OffStack<Room> room;
    for (int64_t token = 0; token < band.tokens.size(); ++token) {
      std::fill_n(&room->totals[token * kStripRows], panels.size() * kPanelRows, -0.0F);
    }
    Tile tile{};
    tile.panel_bytes = layout_.panel_bytes;
    tile.runs = runs_.data();
    tile.share_of_step =
        ceil_div(layout_.step_bytes, ceil_div(band.tokens.size(), band.most_in_tile));
    tile.has_float_zero_points = layout_.zero_points == ZeroPoints::Float;
    const TileKernels& tiles = tiles_for(band.tokens);
    const bool is_one_tile =
        band.tokens.size() <= band.most_in_tile && !expands(band.tokens) && !tiles.take_bands();
    const int64_t most_steps = is_one_tile   ? INT32_MAX
                               : is_integer_ ? kSharedSteps
                                             : kExpandedSteps;
    const int64_t wide = panels_at_once(tiles, band.tokens.size());
    for (; tile.first_run < std::ssize(runs_); tile.first_run = tile.end_run) {
      tile.end_run = end_of_chunk(tile.first_run, most_steps);
      for (int64_t panel = panels.begin; panel < panels.end;) {
        const int64_t count = std::min(wide, panels.end - panel);
        const Span some{panel, panel + (count == wide || tiles.take_bands() ? count : 1)};
        multiply_chunk(band, some, &room->totals[(panel - panels.begin) * kPanelRows], tile, *room);
        panel = some.end;
      }
    }
    finish(band, panels, room->totals.data());
  }

 private:
  IntegerKernels find_integers() const {
    const bool in_blocks = static_cast<bool>(task_.block_scale);
    const bool runs_suit_amx =
        layout_.groups == 1 || layout_.group % (in_blocks ? kActivationBlock : kAmxDepth) == 0;
    const bool has_tokens_enough = task_.tokens / std::ssize(task_.groups) >=
                                   (in_blocks ? kLeastAmxTokensInBlocks : kLeastAmxTokens);
    const AmxKernels* amx = runs_suit_amx && has_tokens_enough ? amx_beside(rows_) : nullptr;
    return (amx ? amx->integers : kernels_.integers)(layout_.format, has_zero_points_, in_blocks);
  }

  int64_t panels_at_once(const TileKernels& tiles, int64_t tokens) const {
    if (tiles.take_bands()) return tiles.wide_panels;
    if (tokens > 1) return tiles.panels_of_tile();
    return !is_integer_ || layout_.panel_bytes >= kLeastStream ? tiles.wide_panels : 1;
  }

  bool expands(Span tokens) const {
    return !is_integer_ && tokens.size() > floats_.decoding.most_tokens;
  }

  const TileKernels& tiles_for(Span tokens) const {
    return is_integer_ ? integers_.tiles : expands(tokens) ? kernels_.expanded : floats_.decoding;
  }

  std::pmr::vector<Band> find_bands(std::pmr::memory_resource* memory) const {
    std::pmr::vector<Band> bands(memory);
    bands.reserve(task_.groups.size() + task_.tokens / kBandTokens);
    Span tokens{0, 0};
    for (int64_t group = 0; group < std::ssize(task_.groups); ++group) {
      tokens = {tokens.end, task_.groups[group].end};
      add_bands(tokens, tiles_for(tokens).most_tokens, group, bands);
    }
    return bands;
  }

  /// It takes one run at least.
  int64_t end_of_chunk(int64_t first, int64_t most_steps) const {
    const auto fits = [&](const Run& run) {
      return run.steps_before + run.steps - runs_[first].steps_before <= most_steps &&
             run.group - runs_[first].group < kMostGroups;
    };
    return std::partition_point(runs_.begin() + first + 1, runs_.end(), fits) - runs_.begin();
  }

  void load_scales(const WeightGroup& weight, Span panels, Tile& tile, Room& room) const {
    const int64_t first = runs_[tile.first_run].group * kPanelRows;
    const int64_t count = (runs_[tile.end_run - 1].group + 1) * kPanelRows - first;
    const Rescaling global{.enabled = weight.global_scale != 1, .scale = {weight.global_scale}};
    const bool are_ready = layout_.scale_dtype == DType::Float32 && !global.enabled;
    tile.scales = are_ready ? (layout_.scales_of(weight.weight, panels.begin) + first).data
                            : Source::of(room.scales.data()).data;
    tile.scales_pitch = are_ready ? layout_.panel_bytes : kScalesOfPanel * int64_t{sizeof(float)};
    tile.zero_points = room.zero_points.data();
    for (int64_t i = 0; i < panels.size(); ++i) {
      const Source scales = layout_.scales_of(weight.weight, panels.begin + i) + first;
      const Sink floats = Sink::of(&room.scales[i * kScalesOfPanel]);
      if (const FormatRow* format = scale_format(scales.dtype)) {
        rows_.decode(scales.data, count, *format, global,
                     /*stream=*/false, floats);
      } else if (!are_ready) {
        rows_.convert(scales, count, global, /*stream=*/false, floats);
      }
      if (!has_zero_points_) continue;
      rows_.convert(layout_.zero_points_of(weight.weight, panels.begin + i) + first, count, {},
                    /*stream=*/false, Sink::of(&room.zero_points[i * kScalesOfPanel]));
    }
  }

  void multiply_chunk(const Band& band, Span panels, float* totals, Tile& tile, Room& room) const {
    const WeightGroup& weight = task_.groups[band.group];
    tile.codes = layout_.codes_of(weight.weight, panels.begin) +
                 runs_[tile.first_run].first_step * layout_.step_bytes;
    tile.panels = panels.size();
    load_scales(weight, panels, tile, room);
    if (expands(band.tokens)) {
      floats_.expand(tile, room.expanded.data());
      tile.codes = Source::of(room.expanded.data()).data;
    }
    const TileKernels& tiles = tiles_for(band.tokens);
    const int64_t steps = runs_[tile.end_run - 1].first_step + runs_[tile.end_run - 1].steps -
                          runs_[tile.first_run].first_step;
    tile.share_at = 0;
    band.for_each_tile([&](Span tokens) {
      x_.select(tokens, tile);
      tile.totals = Sink::of(totals + (tokens.begin - band.tokens.begin) * kStripRows).data;
      tiles.kernel_for(tile)(tile);
      tile.share_at += steps * tile.share_of_step;
    });
  }

  void finish(const Band& band, Span panels, const float* totals) const {
    const int64_t first = panels.begin * kPanelRows;
    const int64_t count = std::min(panels.end * kPanelRows, layout_.rows) - first;
    EpilogueRow operands;
    if (const Source bias = task_.groups[band.group].bias)
      operands.addend.each = (bias + first).data;
    for (int64_t token = band.tokens.begin; token < band.tokens.end;
         ++token, totals += kStripRows) {
      operands.row_scale = task_.token_scale ? task_.token_scale[token] : 1;
      if (!x_.is_ordinary(token)) operands.row_scale = kNaN;
      rows_.epilogue(Source::of(totals), count, operands, /*stream=*/false,
                     task_.out + (token * layout_.rows + first));
    }
  }

  const Kernels& rows_;
  const LinearTask& task_;
  const PackedLayout& layout_;
  const MatmulKernels& kernels_;
  bool has_zero_points_;
  bool is_integer_;
  IntegerKernels integers_;
  FloatKernels floats_;
  std::pmr::vector<Run> runs_;
  std::pmr::vector<Band> bands_;
  ArrangedTokens x_;
};

}  // namespace

void run(const Runtime& runtime, const LinearTask& task) {
  const Product product(runtime, task);
  for_each_strip(runtime, product.bands(), task.layout.rows, task.layout.columns,
                 [&](const Band& band, Span panels) { product.multiply(band, panels); });
}

}  // namespace lowcast::cpu
