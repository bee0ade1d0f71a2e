// The two inner loops of every product. Each keeps a tile of sums in registers.
#pragma once

#include "vectors.h"

template <int kValue>
struct Size {
  static constexpr int value = kValue;
};

// Covers `count` with tiles of the given sizes, largest first, of which the last must be 1.
template <int... kSizes, class Function>
INLINE void for_tiles(Index count, const Function& function) {
  Index first = 0;
  ([&] { for (; first + kSizes <= count; first += kSizes) function(first, Size<kSizes>()); }(),
   ...);
}

// A panel is [depth][kPanelWidth]: so many rows of activations, transposed. The other side of
// their product is then read value by value, in whatever layout it has, and is never repacked.
constexpr int kPanelWidth = 16, kPanelVectors = kPanelWidth / kLanes;
constexpr int kTileRows = 12 / kPanelVectors;

template <class Function>
INLINE void for_panel_tiles(Index count, const Function& function) {
  for_tiles<kTileRows, 4, 1>(count, function);
}

// out[row][:] (+)= the sum over k of matrix[row * row_stride + k * depth_stride] * panel[k][:]
// Meanwhile it prefetches `ahead_step` bytes for each k, from `ahead` on.
template <int kRows, bool kAccumulates = false, class Word>
INLINE void panel_tile(const Word* matrix, Index row_stride, Index depth_stride, const Word* panel,
                       Index depth, float* out, const char* ahead = nullptr, Index ahead_step = 0) {
  Vec<Word> sums[kRows][kPanelVectors] = {};
#pragma unroll 2
  for (Index k = 0; k < depth; ++k) {
    if (ahead_step) __builtin_prefetch(ahead + k * ahead_step, 0, 2);
    Vec<Word> columns[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) {
      columns[v] = load<Vec<Word>>(panel + k * kPanelWidth + v * kLanes);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Vec<Word> value = matrix[row * row_stride + k * depth_stride];
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = multiply_add(sums[row][v], value, columns[v]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < kPanelVectors; ++v) {
      float* to = out + row * kPanelWidth + v * kLanes;
      const Floats values = __builtin_convertvector(sums[row][v], Floats);
      store(to, kAccumulates ? load<Floats>(to) + values : values);
    }
  }
}

// out[row][o * gap] = x[row] . matrix[o * gap], for so few rows that a panel would be mostly empty.
// Given `ahead`, it meanwhile prefetches as many bytes from there as it reads of the matrix.
template <class Format, int kRows, int kOutputs, class Word = typename Format::Word>
INLINE void dot_tile(const Word* x, const char* matrix, Index row_bytes, Index gap, float* out,
                     Index out_stride, const char* ahead) {
  constexpr Index kStep = kLanes * Format::kBytes, kPrefetchBytes = 1024;
  const Index words = ceil_div(row_bytes, Format::kBytes);
  Vec<Word> sums[kRows][kOutputs] = {};
  auto add = [&](Index step, Index bytes) __attribute__((always_inline)) {
    Vec<Word> weights[kOutputs];
    for (int o = 0; o < kOutputs; ++o) {
      const char* from = matrix + o * gap * row_bytes + step * kStep;
      // So much arithmetic leaves the processor too little room to read ahead by itself.
      if (kRows * sizeof(Word) >= 8 * Format::kBytes) __builtin_prefetch(from + kPrefetchBytes);
      weights[o] = Format::read(from, bytes);
    }
    for (int row = 0; row < kRows; ++row) {
      const Index x_bytes = ceil_div(bytes, Format::kBytes) * sizeof(Word);
      const auto values = load<Vec<Word>>(x + row * words + step * kLanes, x_bytes);
      for (int o = 0; o < kOutputs; ++o) {
        sums[row][o] = multiply_add(sums[row][o], values, weights[o]);
      }
    }
  };
  const Index steps = row_bytes / kStep;
  for (Index step = 0; step < steps; ++step) {
    for (Index line = 0; ahead && line < kOutputs * kStep; line += 64) {
      __builtin_prefetch(ahead + step * kOutputs * kStep + line);
    }
    add(step, kStep);
  }
  if (row_bytes % kStep) add(steps, row_bytes % kStep);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) out[row * out_stride + o * gap] = sum(sums[row][o]);
  }
}

// A tile takes its outputs from distant parts of the matrix. The processor follows a few long
// streams by itself, and so reads memory faster than it does for neighbouring rows.
template <class Format, class Word = typename Format::Word>
INLINE void dot_products(const Word* x, Index rows, const char* matrix, Index outputs,
                         Index row_bytes, float* out, Index out_stride,
                         const char* ahead = nullptr) {
  const Index words = ceil_div(row_bytes, Format::kBytes);
  for_tiles<4, 3, 2, 1>(rows, [&](Index row, auto height) {
    // A product of integers needs a register more.
    constexpr int kStreams = __is_same(Word, int32_t) && height.value == 4 ? 2 : 3;
    const Index gap = outputs / kStreams;
    auto tile = [&](Index output, Index done, auto width) __attribute__((always_inline)) {
      dot_tile<Format, height.value, width.value>(
          x + row * words, matrix + output * row_bytes, row_bytes, gap,
          out + row * out_stride + output, out_stride, ahead ? ahead + done * row_bytes : nullptr);
    };
    for (Index i = 0; i < gap; ++i) tile(i, i * kStreams, Size<kStreams>());
    for (Index i = gap * kStreams; i < outputs; ++i) tile(i, i, Size<1>());
  });
}
