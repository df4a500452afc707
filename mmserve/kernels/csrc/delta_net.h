// Gated DeltaNet in three parallel stages: the convolution, by heads; the recurrence, by strips of
// a state; and the gated norm, by rows. interface.py has the formulas.
#pragma once

#include "delta_plan.h"
#include "rowwise.h"

namespace {

constexpr int64_t kTokensAhead = 4;  // the prefetch distance

// interface.py's DeltaNetWeights, without eps.
struct DeltaNetWeights {
  const float *conv, *a_log, *dt_bias, *norm;
};

// log(1 + exp(x)). The last term restores what rounding takes from 1 + small.
INLINE Vec softplus(Vec x) {
  Vec small = exp_up_to_88(-abs(x)), sum = 1.0f + small;
  return max(Vec{}, x) + (log(sum) + (small - (sum - 1.0f)) / sum);
}

INLINE void prefetch_floats(const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(values + i);
}

// Runs the tokens of a plan through one layer.
class DeltaNet {
 public:
  DeltaNet(const DeltaPlan& plan, const DeltaNetWeights& weights, const StateCache& states,
           int64_t layer)
      : plan_(plan), weights_(weights), states_(states), layer_(layer), size_(plan.tokens.size()) {
    thread_local Scratch scratch;
    mixed_ = scratch.floats(size_ * (states.conv_width() + 2 * states.value_heads));
    gates_ = {mixed_ + size_ * states.conv_width(), 2 * states.value_heads};
  }

  // Stores the states and drafts that the plan names, and leaves q @ S in the place of each v.
  void run() const {
    int64_t sequences = plan_.sequences.size();
    if (sequences == 0) return;
    // A sequence has a task for each head of q, k and v, and one for its gates.
    int64_t heads = 2 * states_.key_heads + states_.value_heads;
    parallel_for(sequences * (heads + 1), 1, [&](int64_t task, int64_t) {
      const Sequence& sequence = plan_.sequences[task / (heads + 1)];
      int64_t head = task % (heads + 1);
      head < heads ? convolve_head(sequence, head) : compute_gates(sequence);
    });
    int64_t strips = states_.value_width() / kStripWidth;
    parallel_for(sequences * strips, 2, [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        int64_t next = std::min(task + 1, sequences * strips - 1);
        walk_strip(plan_.sequences[task / strips], task % strips,
                   stored_strip(plan_.sequences[next / strips].read, next % strips));
      }
    });
  }

  // rms_norm(q @ S) * silu(z) for each head of one token, after `run`.
  void gated_norm(int64_t token, const float* z, float eps, float* out) const {
    int64_t dim = states_.value_dim;
    for (int64_t head = 0; head < states_.value_heads; ++head)
      rms_norm_row(values(head)[token], weights_.norm, out + head * dim, dim, eps);
    silu_mul_row(z, out, out, states_.value_width());
  }

 private:
  using Sequence = DeltaPlan::Sequence;

  // Each head's convolved channels are [tokens][dim], so that a strip reads them in order.
  Rows<float> mixed(int64_t channel, int64_t dim) const { return {mixed_ + channel * size_, dim}; }
  Rows<float> values(int64_t head) const {
    return mixed(2 * states_.key_width() + head * states_.value_dim, states_.value_dim);
  }

  float* stored_strip(int64_t slot, int64_t strip) const {
    return slot < 0 ? nullptr : states_.strips(slot, layer_) + strip * states_.strip_size();
  }

  // `head` counts through the heads of q, then those of k and v.
  void convolve_head(const Sequence& sequence, int64_t head) const {
    int64_t value_head = head - 2 * states_.key_heads;
    int64_t dim = value_head < 0 ? states_.key_dim : states_.value_dim;
    int64_t channel = value_head < 0 ? head * dim : 2 * states_.key_width() + value_head * dim;
    float factor = head < states_.key_heads ? 1 / std::sqrt(static_cast<float>(dim)) : 1;
    Rows<float> out = mixed(channel, dim);
    for (int64_t t = sequence.first; t < sequence.end; ++t) {
      if (t + kTokensAhead < sequence.end)
        prefetch_floats(plan_.tokens[t + kTokensAhead].qkv + channel, dim);
      convolve(plan_.taps(t), channel, dim, out[t]);
      if (value_head < 0) normalize(out[t], dim, factor);
      store_inputs(t, channel, dim);
    }
  }

  void convolve(const float* const* taps, int64_t channel, int64_t dim, float* out) const {
    Rows<const float> weights = {weights_.conv, states_.conv_width()};
    for (int64_t i = 0, conv_size = states_.conv_size; i < dim; i += kPanelWidth) {
      Vec sums[kLineVectors] = {};
      for (int64_t tap = 0; tap < conv_size; ++tap)
        UNROLLED for (int v = 0; v < kLineVectors; ++v) {
          int64_t at = channel + i + v * kLanes;
          sums[v] = fma(load(weights[tap] + at), load(taps[tap] + at), sums[v]);
        }
      UNROLLED for (int v = 0; v < kLineVectors; ++v) store(out + i + v * kLanes, sums[v]);
    }
    for (int64_t i = 0; i < dim; i += kLanes)
      store(out + i, load(out + i) * sigmoid(load(out + i)));
  }

  static void normalize(float* x, int64_t dim, float factor) {
    RowSum squares;
    for (int64_t i = 0; i < dim; i += kLanes) squares.add_square(load(x + i));
    factor /= std::sqrt(squares.total() + 1e-6f);
    for (int64_t i = 0; i < dim; i += kLanes) store(x + i, drop_negligible(load(x + i) * factor));
  }

  // Only this task touches these channels. If it writes the slot that it read, that is at the last
  // token, and each input moves to an earlier place than its own.
  void store_inputs(int64_t t, int64_t channel, int64_t dim) const {
    const DeltaPlan::Token& token = plan_.tokens[t];
    if (token.slots.draft >= 0)
      std::copy_n(token.qkv + channel, dim, states_.draft(token.slots.draft, layer_) + channel);
    for (int64_t slot : {token.slots.snapshot, token.slots.write}) {
      if (slot < 0) continue;
      Rows<float> history = {states_.history(slot, layer_) + channel, states_.conv_width()};
      for (int64_t i = 1; i < states_.conv_size; ++i)
        std::copy_n(plan_.taps(t)[i] + channel, dim, history[i - 1]);
    }
  }

  // Turns b and a into each head's beta and decay.
  void compute_gates(const Sequence& sequence) const {
    int64_t heads = states_.value_heads;
    for (int64_t t = sequence.first; t < sequence.end; ++t) {
      const DeltaPlan::Token& token = plan_.tokens[t];
      if (t + kTokensAhead < sequence.end)
        prefetch_floats(plan_.tokens[t + kTokensAhead].gates, 2 * heads);
      for (int64_t i = 0, left = heads; left > 0; i += kLanes, left -= kLanes) {
        Vec b = load_up_to(token.gates + i, left), a = load_up_to(token.gates + heads + i, left);
        Vec step = softplus(a + load_up_to(weights_.dt_bias + i, left));
        Vec decay = exp_up_to_88(-exp(load_up_to(weights_.a_log + i, left)) * step);
        store_up_to(gates_[t] + i, left, drop_negligible(sigmoid(b)));
        store_up_to(gates_[t] + heads + i, left, drop_negligible(decay));
      }
      if (token.slots.draft >= 0)
        std::copy_n(token.gates, 2 * heads,
                    states_.draft(token.slots.draft, layer_) + states_.conv_width());
    }
  }

  // `upcoming` is the strip that this thread is likely to read next, or null.
  void walk_strip(const Sequence& sequence, int64_t strip, const float* upcoming) const {
    int64_t key_dim = states_.key_dim, heads = states_.value_heads, size = states_.strip_size();
    int64_t head = strip * kStripWidth / states_.value_dim;
    int64_t key_channel = head / (heads / states_.key_heads) * key_dim;
    Rows<float> q = mixed(key_channel, key_dim);
    Rows<float> k = mixed(states_.key_width() + key_channel, key_dim);
    Rows<float> v = values(head).from(0, strip * kStripWidth - head * states_.value_dim);

    thread_local Scratch scratch;
    Rows<float> buffers = {scratch.floats((sequence.num_buffers + 1) * size), size};
    float* start = stored_strip(sequence.read, strip);
    if (!start) std::fill_n(start = buffers[sequence.num_buffers], size, 0.0f);
    auto state_after = [&](int64_t t) {
      if (t == DeltaPlan::kNone) return start;
      const DeltaPlan::Token& token = plan_.tokens[t];
      return token.slots.write < 0 ? buffers[token.buffer] : stored_strip(token.slots.write, strip);
    };

    alignas(64) float recalled[kStripWidth];
    if (!upcoming) upcoming = start;
    for (int64_t t = sequence.first; t < sequence.end; ++t) {
      const DeltaPlan::Token& token = plan_.tokens[t];
      float *source = state_after(token.parent), *target = state_after(t);
      bool is_first = t == sequence.first;
      if (is_first || token.parent != t - 1)
        recall(source, k[t], key_dim, recalled, is_first ? upcoming : source);
      int64_t next = std::min(t + 1, sequence.end - 1);
      __builtin_prefetch(v[next]);
      StripInputs inputs = {q[t], k[t], k[next], gates_[t][heads + head], gates_[t][head]};
      advance(source, target, inputs, key_dim, v[t], recalled,
              is_first ? upcoming + size / 2 : source);
      if (token.slots.snapshot >= 0)
        stream_copy(target, stored_strip(token.slots.snapshot, strip), size);
    }
  }

  const DeltaPlan& plan_;
  const DeltaNetWeights weights_;
  const StateCache states_;
  const int64_t layer_, size_;
  float* mixed_;
  Rows<float> gates_;  // each head's beta, then each head's decay
};

void delta_net(const float* x, const DeltaNetWeights* weights, float eps, const StateCache* states,
               int64_t layer, const AttentionBatch* batch, const StateSlots* slots, float* out,
               int64_t rows) {
  int64_t width = states->value_width(), z_column = states->conv_width();
  Rows<const float> input = {x, z_column + width + 2 * states->value_heads};
  DeltaPlan plan(*states, layer, rows);
  plan_batch(plan, input, z_column + width, *batch, slots);
  DeltaNet net(plan, *weights, *states, layer);
  net.run();
  int64_t used_rows = plan.tokens.size();
  stream_rows(out, rows, width, [&](int64_t row, float* normed) {
    if (row < used_rows) net.gated_norm(row, input[row] + z_column, eps, normed);
    else std::fill_n(normed, width, 0.0f);
  });
}

void replay_delta_net(const DeltaNetWeights* weights, const StateCache* states, int64_t layer,
                      const StateSlots* slots, int64_t sequences, int64_t path_length) {
  DeltaPlan plan(*states, layer, sequences * path_length);
  plan_replay(plan, *states, layer, slots, sequences, path_length);
  DeltaNet(plan, *weights, *states, layer).run();
}

}  // namespace
