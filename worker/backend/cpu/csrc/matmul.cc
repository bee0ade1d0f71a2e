// Products of activations with a matrix of weights, which is read in place as [outputs, inputs].

#include "tiles.h"

namespace {

// A multiple of every tile's height, and of a cache line of results.
constexpr Index kOutputsPerTask = 48;
// Dot products take at least so much of a matrix in a task, so that their streams are long.
constexpr Index kStreamedBytes = 384 << 10;

template <class Format, class Word = typename Format::Word>
void multiply_panels(const Word* panels, Index rows, const char* matrix, Index outputs,
                     Index row_bytes, float* out, Index out_stride) {
  constexpr bool kIsInPlace = __is_same(Format, Float32);
  const Index depth = ceil_div(row_bytes, Format::kBytes);
  Scratch<Word> widened(kIsInPlace ? 0 : outputs * depth);
  const Word* words = kIsInPlace ? (const Word*)matrix : widened;
  alignas(64) float block[kOutputsPerTask * kPanelWidth];
  for (Index row = 0; row < rows; row += kPanelWidth) {
    for_panel_tiles(outputs, [&](Index first, auto size) {
      if (!kIsInPlace && row == 0) {
        for (Index output = first; output < first + size.value; ++output) {
          widen<Format>(matrix + output * row_bytes, row_bytes, widened + output * depth);
        }
      }
      const char* next_tile = matrix + (first + size.value) * row_bytes;
      panel_tile<size.value>(words + first * depth, depth, 1, panels + row * depth, depth,
                             block + first * kPanelWidth, next_tile, size.value * Format::kBytes);
    });
    const Index live = min<Index>(rows - row, kPanelWidth);
    transpose(block, kPanelWidth, outputs, live, out + row * out_stride, out_stride);
  }
}

// (x: [rows, words], or its panels; matrix) to [rows, outputs] in float32.
// The words of x are float32, or pairs of int16 for a matrix of int8.
void matmul(Call call) {
  const Buffer x = call.argument(0), matrix = call.argument(1), out = call.result(0);
  const Index rows = out.dims[0], outputs = out.dims[1];
  auto multiply = [&]<class Format>(Format) {
    const Index row_bytes = matrix.dims[1] * (__is_same(Format, Int8Pair) ? 1 : Format::kBytes);
    const bool has_panels = x.rank == 3;
    const Index size = kOutputsPerTask *
                       (has_panels ? 1 : ceil_div(kStreamedBytes, kOutputsPerTask * row_bytes));
    call.parallel_for(ceil_div(outputs, size), [&](Index task) {
      const Index first = task * size, count = min(outputs - first, size);
      const auto* words = x.as<typename Format::Word>();
      const char* block = matrix.as<char>() + first * row_bytes;
      float* to = out.as<float>() + first;
      if (has_panels) {
        multiply_panels<Format>(words, rows, block, count, row_bytes, to, outputs);
      } else {
        dot_products<Format>(words, rows, block, count, row_bytes, to, outputs);
      }
    });
  };
  x.dtype == XLA_FFI_DataType_S32 ? multiply(Int8Pair()) : with_float_format(matrix, multiply);
}

// [rows, words] to [panels, words, kPanelWidth], for any type of 32 bits.
void pack_panels(Call call) {
  const Buffer x = call.argument(0), out = call.result(0);
  const Index rows = x.dims[0], words = x.dims[1];
  call.parallel_for(out.dims[0], [&](Index panel) {
    const Index first = panel * kPanelWidth, live = min<Index>(rows - first, kPanelWidth);
    int32_t* to = out.as<int32_t>() + first * words;
    if (live < kPanelWidth) memset(to, 0, words * kPanelWidth * sizeof(*to));
    transpose(x.as<int32_t>() + first * words, words, live, words, to, kPanelWidth);
  });
}

// [rows, inputs] to values from -127 to 127 as pairs of int16, and each row's scale.
void quantize_rows(Call call) {
  const Buffer x = call.argument(0), out = call.result(0), scales = call.result(1);
  const Index rows = x.dims[0], inputs = x.dims[1], padded = 2 * out.dims[1];
  call.parallel_for(ceil_div(rows, kPanelWidth), [&](Index task) {
    for (Index row = task * kPanelWidth; row < min(rows, (task + 1) * kPanelWidth); ++row) {
      const float* from = x.as<float>() + row * inputs;
      // Magnitudes are ordered as their bits are, and NaN is above them all.
      Ints largest = 0;
      for (Index i = 0; i < inputs; i += kLanes) {
        const Ints bits = load<Ints>(from + i, 4 * (inputs - i));
        largest = __builtin_elementwise_max(largest, bits & INT32_MAX);
      }
      const float magnitude = __builtin_bit_cast(float, __builtin_reduce_max(largest));
      const float scale = scales.as<float>()[row] = max(1e-30f, magnitude / 127);
      const float inverse = 1 / scale;
      for (Index i = 0; i < padded; i += kLanes) {
        // The sum has the nearest integer in its low bits.
        const Floats rounded = load<Floats>(from + i, 4 * (inputs - i)) * inverse + 0x1.8p23f;
        store(out.as<int16_t>() + row * padded + i,
              __builtin_convertvector(Ints(rounded), Vec<int16_t>), padded - i);
      }
    }
  });
}

}  // namespace

EXPORT_KERNEL(matmul)
EXPORT_KERNEL(pack_panels)
EXPORT_KERNEL(quantize_rows)
