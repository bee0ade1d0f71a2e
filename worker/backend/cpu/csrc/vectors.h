// Vectors of the processor's width, and reading each stored type into them.
#pragma once

#include <string.h>

#include "ffi.h"

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T, int kSize = kLanes>
using Vec = T __attribute__((ext_vector_type(kSize)));
using Floats = Vec<float>;
using Ints = Vec<int32_t>;

#define INLINE [[gnu::always_inline]] inline

template <class V>
INLINE V load(const void* from) {
  V values;
  memcpy(&values, from, sizeof(V));
  return values;
}

// The lanes past `bytes` are zero.
template <class V>
INLINE V load(const void* from, Index bytes) {
  if (bytes >= Index(sizeof(V))) [[likely]] return load<V>(from);
  V values = 0;
  memcpy(&values, from, bytes);
  return values;
}

template <class T>
INLINE void store(T* to, Vec<T> values, Index count = kLanes) {
  if (count >= kLanes) [[likely]] {
    memcpy(to, &values, sizeof(values));
  } else {
    memcpy(to, &values, count * sizeof(T));
  }
}

INLINE int32_t sum(Ints values) { return __builtin_reduce_add(values); }
INLINE float sum(Floats values) {
#pragma clang fp reassociate(on)
  float total = -0.0f;
  for (int i = 0; i < kLanes; ++i) total += values[i];
  return total;
}

INLINE Floats multiply_add(Floats sums, Floats a, Floats b) { return sums + a * b; }

// Each lane of `a` and `b` holds two int16, and both products are added.
INLINE Ints multiply_add(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return _mm512_dpwssd_epi32(sums, a, b);
#elif defined(__AVX2__)
  return sums + Ints(_mm256_madd_epi16(a, b));
#else
  return sums + Ints(_mm_madd_epi16(a, b));
#endif
}

// For x <= 0. It is exactly 0 below -87, and NaN for NaN.
INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // x = n ln 2 + r. The low bits of `rounded` are the exponent of 2 to the n.
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = 1.0f / 5040;
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  for (float coefficient : kTaylor) series = series * r + coefficient;
  return x < -87.0f ? Floats(0) : series * Floats(Ints(rounded) << 23);
}

// A format is how values are stored. It reads `kBytes` of them into a lane of type `Word`.
struct Float32 {
  using Word = float;
  static constexpr Index kBytes = 4;
  INLINE static Floats read(const char* from, Index bytes) { return load<Floats>(from, bytes); }
};

struct BFloat16 {
  using Word = float;
  static constexpr Index kBytes = 2;
  INLINE static Floats read(const char* from, Index bytes) {
    return Floats(__builtin_convertvector(load<Vec<uint16_t>>(from, bytes), Ints) << 16);
  }
};

struct Float8E4M3 {
  using Word = float;
  static constexpr Index kBytes = 1;
  INLINE static Floats read(const char* from, Index bytes) {
    const Ints bits = __builtin_convertvector(load<Vec<int8_t>>(from, bytes), Ints);
    const Ints code = bits & 0x7F, normal = (code << 20) + (120 << 23);
    const Ints subnormal = Ints(__builtin_convertvector(code, Floats) * 0x1p-9f);
    return Floats((code < 8 ? subnormal : normal) | (code == 0x7F) | (bits & INT32_MIN));
  }
};

struct Int8 {
  using Word = float;
  static constexpr Index kBytes = 1;
  INLINE static Floats read(const char* from, Index bytes) {
    return __builtin_convertvector(load<Vec<int8_t>>(from, bytes), Floats);
  }
};

struct Int8Pair {
  using Word = int32_t;
  static constexpr Index kBytes = 2;
  INLINE static Ints read(const char* from, Index bytes) {
    const auto values = load<Vec<int8_t, 2 * kLanes>>(from, bytes);
    return Ints(__builtin_convertvector(values, Vec<int16_t, 2 * kLanes>));
  }
};

// Calls `function` with the format of a buffer. A KV cache holds narrow floats as integers.
template <class Function>
void with_float_format(const Buffer& buffer, const Function& function) {
  switch (buffer.dtype) {
    case XLA_FFI_DataType_F32: return function(Float32());
    case XLA_FFI_DataType_BF16:
    case XLA_FFI_DataType_S16: return function(BFloat16());
    case XLA_FFI_DataType_F8E4M3FN:
    case XLA_FFI_DataType_U8: return function(Float8E4M3());
    case XLA_FFI_DataType_S8: return function(Int8());
    default: abort();
  }
}

template <class Format>
void widen(const char* from, Index bytes, typename Format::Word* to) {
  constexpr Index kStep = kLanes * Format::kBytes;
  for (; bytes >= kStep; from += kStep, bytes -= kStep, to += kLanes) {
    store(to, Format::read(from, kStep));
  }
  if (bytes) store(to, Format::read(from, bytes), ceil_div(bytes, Format::kBytes));
}

// to[column][row] = from[row][column]
template <class T>
void transpose(const T* from, Index from_stride, Index rows, Index columns, T* to,
               Index to_stride) {
  using Four = Vec<T, 4>;
  const Index whole_rows = rows & -4, whole_columns = columns & -4;
  for (Index column = 0; column < whole_columns; column += 4) {
    for (Index row = 0; row < whole_rows; row += 4) {
      Four block[4];
      for (int i = 0; i < 4; ++i) block[i] = load<Four>(from + (row + i) * from_stride + column);
      for (int i = 0; i < 4; ++i) {
        const Four turned = {block[0][i], block[1][i], block[2][i], block[3][i]};
        memcpy(to + (column + i) * to_stride + row, &turned, sizeof(turned));
      }
    }
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}
