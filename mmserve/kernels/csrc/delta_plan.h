// Gated DeltaNet's states, and the plan of one call: which token follows which, and what is stored.
// A batch and a replay differ only in their plans, so they give the same bits.
#pragma once

#include "attention.h"
#include "recurrence.h"

namespace {

// One row of `state_slots`. See interface.py.
struct StateSlots {
  int32_t read, write, snapshot, draft;
};

// interface.py's StateCache, with a 64-bit word for each field.
struct StateCache {
  float *recurrent, *conv, *drafts;
  int64_t layers, draft_rows, key_heads, value_heads, key_dim, value_dim, conv_size;

  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  int64_t conv_width() const { return 2 * key_width() + value_width(); }
  int64_t strip_size() const { return key_dim * kStripWidth; }

  // The strips of all heads, one after another.
  float* strips(int64_t slot, int64_t layer) const {
    return recurrent + (slot * layers + layer) * value_width() * key_dim;
  }
  float* history(int64_t slot, int64_t layer) const {
    return conv + (slot * layers + layer) * (conv_size - 1) * conv_width();
  }
  // A kept row is q, k and v before the convolution, then b and a.
  float* draft(int64_t row, int64_t layer) const {
    return drafts + (layer * draft_rows + row) * (conv_width() + 2 * value_heads);
  }
};

class DeltaPlan {
 public:
  static constexpr int64_t kNone = -1;

  struct Token {
    const float *qkv, *gates;  // its inputs; the gates are b, then a
    StateSlots slots;
    int64_t parent;  // without one, it follows the sequence's READ slot
    int64_t last_child = kNone;
    int64_t buffer = 0;  // the strip of scratch for its state, if it has no WRITE slot
  };
  struct Sequence {
    int64_t first, end, read, num_buffers;
  };

  std::vector<Token> tokens;
  std::vector<Sequence> sequences;  // those that have tokens

  DeltaPlan(const StateCache& states, int64_t layer, int64_t max_tokens)
      : states_(states), layer_(layer) {
    tokens.reserve(max_tokens);
    taps_.resize(max_tokens * states.conv_size);
  }

  // The inputs that a token's convolution spans, the oldest first.
  const float* const* taps(int64_t token) const { return &taps_[token * states_.conv_size]; }

  // Makes a sequence of the tokens that were added since the last one.
  void end_sequence() {
    int64_t first = sequences.empty() ? 0 : sequences.back().end, end = tokens.size();
    if (first == end) return;
    int64_t read = tokens[first].slots.read;
    for (int64_t t = first; t < end; ++t) link(t, read);
    sequences.push_back({first, end, read, assign_buffers(first, end)});
  }

 private:
  void link(int64_t t, int64_t read) {
    int64_t parent = tokens[t].parent, earlier = states_.conv_size - 1;
    if (parent != kNone) tokens[parent].last_child = t;
    if (read < 0) zeros_.resize(states_.conv_width());
    const float** own = &taps_[t * states_.conv_size];
    for (int64_t i = 0; i < earlier; ++i) {
      if (parent != kNone) own[i] = taps(parent)[i + 1];
      else if (read < 0) own[i] = zeros_.data();
      else own[i] = states_.history(read, layer_) + i * states_.conv_width();
    }
    own[earlier] = tokens[t].qkv;
  }

  // A last child overwrites its parent's state, so a chain needs one buffer and a tree only a few.
  int64_t assign_buffers(int64_t first, int64_t end) {
    int64_t count = 0;
    free_buffers_.clear();
    for (int64_t t = first; t < end; ++t) {
      Token& token = tokens[t];
      if (token.parent != kNone && tokens[token.parent].last_child == t)
        token.buffer = tokens[token.parent].buffer;
      else if (free_buffers_.empty()) token.buffer = count++;
      else token.buffer = free_buffers_.back(), free_buffers_.pop_back();
      if (token.last_child == kNone) free_buffers_.push_back(token.buffer);
    }
    return count;
  }

  const StateCache& states_;
  int64_t layer_;
  std::vector<const float*> taps_;
  std::vector<float> zeros_;
  std::vector<int64_t> free_buffers_;
};

// The earlier row of this sequence that holds the position before this row's.
int64_t parent_row(const AttentionBatch& batch, int64_t sequence, int64_t row) {
  auto index_of = [&](int64_t of_row, int64_t back) -> int64_t {
    int64_t position = batch.lengths[of_row] - 1 - back;
    int64_t depth = position - batch.tree_starts[sequence];
    return depth < 0 ? position : batch.paths[of_row * batch.path_width + depth];
  };
  for (int64_t earlier = row - 1; earlier >= batch.query_starts[sequence]; --earlier)
    if (index_of(earlier, 0) == index_of(row, 1)) return earlier;
  return DeltaPlan::kNone;
}

// Token t is row t of x.
void plan_batch(DeltaPlan& plan, Rows<const float> x, int64_t gates_column,
                const AttentionBatch& batch, const StateSlots* slots) {
  for (int64_t s = 0; s < batch.sequences; ++s) {
    for (int64_t row = batch.query_starts[s]; row < batch.query_starts[s + 1]; ++row)
      plan.tokens.push_back({x[row], x[row] + gates_column, slots[row], parent_row(batch, s, row)});
    plan.end_sequence();
  }
}

// `slots` is [sequences][path_length].
void plan_replay(DeltaPlan& plan, const StateCache& states, int64_t layer, const StateSlots* slots,
                 int64_t sequences, int64_t path_length) {
  for (int64_t s = 0; s < sequences; ++s, slots += path_length) {
    for (int64_t i = 0; i < path_length && slots[i].draft >= 0; ++i) {
      const float* kept = states.draft(slots[i].draft, layer);
      int64_t parent = i == 0 ? DeltaPlan::kNone : plan.tokens.size() - 1;
      StateSlots stores = {slots[i].read, slots[i].write, slots[i].snapshot, DeltaPlan::kNone};
      plan.tokens.push_back({kept, kept + states.conv_width(), stores, parent});
    }
    plan.end_sequence();
  }
}

}  // namespace
