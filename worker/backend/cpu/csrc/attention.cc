// Paged attention. It reads only the keys and values that a sequence has, so whatever lies in the
// rest of a page changes nothing.

#include "tiles.h"

namespace {

// A task of a prompt has so many query heads, over all of its rows, and takes keys in blocks.
constexpr Index kQueriesPerTask = 192, kKeysPerBlock = 96;
// Below every score, and finite, so that a query with no keys yet gives no NaN.
constexpr float kNoScore = -1e30f, kMasked = -__builtin_inff();
enum Part { kKeys, kValues };

// Consecutive rows of one sequence.
struct Span {
  Index seq, first_row, rows;
  // Of the first row, and the number of the sequence's keys.
  Index position, num_keys;
};

template <class Format>
class Attention {
 public:
  explicit Attention(Call call)
      : call_(call),
        tokens_(q_.dims[0]),
        heads_(q_.dims[1]),
        dim_(q_.dims[2]),
        kv_heads_(new_kv_.dims[2]),
        group_(heads_ / kv_heads_),
        page_size_(cache_.dims[2] / kv_heads_),
        row_bytes_(dim_ * Format::kBytes) {}

  void run() const {
    const int32_t *kv_lens = call_.argument(4).template as<int32_t>(), *starts = cu_q_lens_;
    const Index num_seqs = *call_.argument(7).template as<int32_t>(), live = starts[num_seqs];
    write_cache(live);
    memset(out_ + live * heads_ * dim_, 0, (tokens_ - live) * heads_ * dim_ * sizeof(float));

    Scratch<Span> spans(tokens_);
    Index count = 0;
    const Index most = max<Index>(kQueriesPerTask / group_, 1);
    for (Index seq = 0; seq < num_seqs; ++seq) {
      for (Index row = starts[seq], end = starts[seq + 1]; row < end; row += most) {
        spans[count++] = {seq, row, min(end - row, most), kv_lens[seq] - (end - row), kv_lens[seq]};
      }
    }
    // From the end, where the longest tasks are.
    call_.parallel_for(count * kv_heads_, [&](Index task) {
      const Span& span = spans[count - 1 - task / kv_heads_];
      const bool is_decode = starts[span.seq + 1] - starts[span.seq] == 1;
      is_decode ? decode(span, task % kv_heads_) : prefill(span, task % kv_heads_);
    });
  }

 private:
  void write_cache(Index live) const {
    const int32_t* slots = call_.argument(3).template as<int32_t>();
    const char* from = new_kv_.as<char>();
    for (Index token = 0; token < live; ++token) {
      const Index page = slots[token] / page_size_, offset = slots[token] % page_size_;
      for (Index head = 0; head < 2 * kv_heads_; ++head, from += row_bytes_) {
        memcpy(page_rows(page, kKeys, head) + offset * row_bytes_, from, row_bytes_);
      }
    }
  }

  char* page_rows(Index page, Part part, Index head) const {
    return cache_.as<char>() + ((page * 2 + part) * kv_heads_ + head) * page_size_ * row_bytes_;
  }

  // Calls function(first key, count, their rows, the next page's rows) for each page's share.
  template <class Function>
  INLINE void for_pages(const Span& span, Part part, Index head, Index first, Index end,
                        const Function& function) const {
    const int32_t* table = page_indices_.as<int32_t>() + span.seq * page_indices_.dims[1];
    for (Index key = first, entry = first / page_size_; key < end; ++entry) {
      const Index offset = key - entry * page_size_, count = min(end - key, page_size_ - offset);
      function(key, count, page_rows(table[entry], part, head) + offset * row_bytes_,
               page_rows(table[entry + (key + count < end)], part, head));
      key += count;
    }
  }

  // A window limits how far back a row sees from its own key, and not how far ahead.
  Index first_key(Index position) const {
    return window_ ? max<Index>(position + 1 - window_, 0) : 0;
  }

  // One row. The time goes to reading the cache: all keys once, and then all values.
  void decode(const Span& span, Index head) const {
    const Index first = first_key(span.position), end = span.num_keys;
    const Index stride = ceil_div(end - first, kLanes) * kLanes;
    const Index at = (span.first_row * heads_ + head * group_) * dim_;
    Scratch<float> weights(group_ * stride);
    for_pages(span, kKeys, head, first, end, [&](Index key, Index count, char* keys, char* next) {
      dot_products<Format>(q_.as<float>() + at, group_, keys, count, row_bytes_,
                           weights + (key - first), stride, next);
    });
    for (Index g = 0; g < group_; ++g) {
      softmax(weights + g * stride, end - first, stride, sinks_[head * group_ + g]);
    }
    float* out = out_ + at;
    memset(out, 0, group_ * dim_ * sizeof(float));
    for_pages(span, kValues, head, first, end, [&](Index key, Index count, char* rows, char* next) {
      for_tiles<4, 3, 2, 1>(group_, [&](Index g, auto size) {
        const float* from = weights + g * stride + (key - first);
        add_values<size.value>(from, stride, rows, count, out + g * dim_, next);
      });
    });
  }

  static void softmax(float* scores, Index count, Index padded, float sink) {
    for (Index i = count; i < padded; ++i) scores[i] = kMasked;
    Floats best = sink, totals = 0;
    for (Index i = 0; i < padded; i += kLanes) best = larger(best, load<Floats>(scores + i));
    best = __builtin_reduce_max(best);
    for (Index i = 0; i < padded; i += kLanes) {
      const Floats weights = exp(load<Floats>(scores + i) - best);
      store(scores + i, weights);
      totals += weights;
    }
    const float inverse = 1 / (sum(totals) + exp(sink - best)[0]);
    for (Index i = 0; i < padded; i += kLanes) store(scores + i, load<Floats>(scores + i) * inverse);
  }

  template <int kHeads>
  INLINE void add_values(const float* weights, Index stride, const char* values, Index count,
                         float* out, const char* ahead) const {
    constexpr Index kWidth = 2 * kLanes, kStep = kLanes * Format::kBytes;
    auto add = [&](Index d, Index left, auto vectors) __attribute__((always_inline)) {
      Floats sums[kHeads][vectors.value] = {};
      for (Index key = 0; key < count; ++key) {
        __builtin_prefetch(ahead + (d * count + key * kWidth) * Format::kBytes);
        for (int v = 0; v < vectors.value; ++v) {
          const char* from = values + key * row_bytes_ + d * Format::kBytes + v * kStep;
          const Floats value = Format::read(from, left * Format::kBytes);
          for (int h = 0; h < kHeads; ++h) sums[h][v] += weights[h * stride + key] * value;
        }
      }
      for (int h = 0; h < kHeads; ++h) {
        for (int v = 0; v < vectors.value; ++v) {
          float* to = out + h * dim_ + d + v * kLanes;
          store(to, load<Floats>(to, left * sizeof(float)) + sums[h][v], left);
        }
      }
    };
    Index d = 0;
    for (; d + kWidth <= dim_; d += kWidth) add(d, kWidth, Size<2>());
    for (; d < dim_; d += kLanes) add(d, dim_ - d, Size<1>());
  }

  // The state of an online softmax for a panel's queries, each in a lane.
  struct Lanes {
    Ints first_key[kPanelVectors], last_key[kPanelVectors];
    Floats best[kPanelVectors], total[kPanelVectors];
    // The keys that any of them sees.
    Index first, end;
  };

  // Several rows. Their queries are the panels of both products, so no sum crosses lanes.
  void prefill(const Span& span, Index head) const {
    const Index queries = span.rows * group_, panels = ceil_div(queries, kPanelWidth);
    const Index panel_size = dim_ * kPanelWidth;
    Scratch<float> q(panels * panel_size), summed(panels * panel_size);
    Scratch<float> block(2 * kKeysPerBlock * dim_);
    Scratch<Lanes> lanes(panels);
    memset(summed, 0, panels * panel_size * sizeof(float));
    auto offset_of = [&](Index query) {
      return ((span.first_row + query / group_) * heads_ + head * group_ + query % group_) * dim_;
    };
    Index end = 0;
    for (Index i = 0; i < panels * kPanelWidth; ++i) {
      // The last panel repeats the last query.
      const Index query = min(i, queries - 1), row = query / group_, own = span.position + row;
      const Index last = min(own + lookahead_[span.first_row + row], span.num_keys - 1);
      const Index lane = i % kPanelWidth, v = lane / kLanes;
      Lanes& state = lanes[i / kPanelWidth];
      if (lane == 0) state.first = first_key(own), state.end = 0;
      end = max(end, state.end = max(state.end, last + 1));
      state.first_key[v][lane % kLanes] = first_key(own);
      state.last_key[v][lane % kLanes] = last;
      const float sink = sinks_[head * group_ + query % group_];
      state.best[v][lane % kLanes] = max(sink, kNoScore);
      state.total[v][lane % kLanes] = sink > kNoScore;
      const float* from = q_.as<float>() + offset_of(query);
      float* to = q + i / kPanelWidth * panel_size + lane;
      for (Index d = 0; d < dim_; ++d) to[d * kPanelWidth] = from[d];
    }

    for (Index first = lanes[0].first; first < end; first += kKeysPerBlock) {
      const Index block_end = min(first + kKeysPerBlock, end);
      float* rows[] = {block, block + kKeysPerBlock * dim_};
      for (Part part : (Part[]){kKeys, kValues}) {
        for_pages(span, part, head, first, block_end, [&](Index key, Index count, char* from, char*) {
          widen<Format>(from, count * row_bytes_, rows[part] + (key - first) * dim_);
        });
      }
      for (Index p = 0; p < panels; ++p) {
        const Index count = min(block_end, lanes[p].end) - first;
        if (count > 0 && block_end > lanes[p].first) {
          attend_block(q + p * panel_size, rows[kKeys], rows[kValues], first, count, lanes[p],
                       summed + p * panel_size);
        }
      }
    }

    for (Index query = 0; query < queries; ++query) {
      const Index p = query / kPanelWidth, lane = query % kPanelWidth;
      const float inverse = 1 / lanes[p].total[lane / kLanes][lane % kLanes];
      const float* from = summed + p * panel_size + lane;
      float* to = out_ + offset_of(query);
      for (Index d = 0; d < dim_; ++d) to[d] = from[d * kPanelWidth] * inverse;
    }
  }

  void attend_block(const float* q, const float* keys, const float* values, Index first,
                    Index count, Lanes& lanes, float* summed) const {
    alignas(64) float weights[kKeysPerBlock * kPanelWidth];
    const Index dim = dim_;
    for_panel_tiles(count, [&](Index key, auto size) {
      panel_tile<size.value>(keys + key * dim, dim, 1, q, dim, weights + key * kPanelWidth);
    });
    for (int v = 0; v < kPanelVectors; ++v) {
      float* column = weights + v * kLanes;
      const Ints first_key = lanes.first_key[v], last_key = lanes.last_key[v];
      Floats best = lanes.best[v], total = 0;
      for (Index i = 0; i < count; ++i) {
        const Ints key = int32_t(first + i), is_seen = (key >= first_key) & (key <= last_key);
        const Floats scores = is_seen ? load<Floats>(column + i * kPanelWidth) : Floats(kMasked);
        store(column + i * kPanelWidth, scores);
        best = larger(best, scores);
      }
      for (Index i = 0; i < count; ++i) {
        const Floats weight = exp(load<Floats>(column + i * kPanelWidth) - best);
        store(column + i * kPanelWidth, weight);
        total += weight;
      }
      const Floats decay = exp(lanes.best[v] - best);
      lanes.best[v] = best;
      lanes.total[v] = lanes.total[v] * decay + total;
      for (Index d = 0; d < dim; ++d) {
        float* to = summed + d * kPanelWidth + v * kLanes;
        store(to, load<Floats>(to) * decay);
      }
    }
    for_panel_tiles(dim, [&](Index d, auto size) {
      panel_tile<size.value, true>(values + d, 1, dim, weights, count, summed + d * kPanelWidth);
    });
  }

  INLINE static Floats larger(Floats a, Floats b) { return b > a ? b : a; }

  const Call call_;
  // The arguments are described in attention.py. The cache is updated in place.
  const Buffer q_ = call_.argument(0), new_kv_ = call_.argument(1), cache_ = call_.result(1);
  const Buffer page_indices_ = call_.argument(5);
  const int32_t* const cu_q_lens_ = call_.argument(6).template as<int32_t>();
  const float* const sinks_ = call_.argument(8).template as<float>();
  const int32_t* const lookahead_ = call_.argument(9).template as<int32_t>();
  const Index window_ = *call_.argument(10).template as<int32_t>();
  float* const out_ = call_.result(0).template as<float>();
  const Index tokens_, heads_, dim_, kv_heads_, group_, page_size_, row_bytes_;
};

void paged_attention(Call call) {
  with_float_format(call.result(1), [&]<class Format>(Format) { Attention<Format>(call).run(); });
}

}  // namespace

EXPORT_KERNEL(paged_attention)
