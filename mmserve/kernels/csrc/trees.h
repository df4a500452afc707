// Builds and verifies draft trees. runner/native_trees.py calls these in place of the tensor code
// that a GPU runs, which defines their results.
//
// Python packs the structs that hold only pointers and sizes, with a 64-bit word for each field.
#pragma once

#include <numeric>

#include "cache.h"
#include "sampling.h"

namespace {

constexpr int64_t kAbsent = -1, kNoToken = -1;  // as in spec/tree.py and runner/verifier.py

// runner/tables.py's RequestTables.
struct RequestTables {
  const int32_t* pages;
  int32_t* token_ids;
  int64_t *lengths, *prompt_lengths, *max_lengths, *position_offsets, *adapter_slots;
  int64_t table_width, dummy_req_index;

  int32_t* tokens_of(int64_t req_index) const {
    return token_ids + req_index * table_width * kPageSize;
  }
};

// Its SeqState.
struct SeqState {
  int64_t *req_indexes, *root_indexes, *root_ids, *root_positions, *output_indexes, *max_depths;
  int64_t* adapter_slots;
  int32_t* slots;
  int64_t count, num_slots;
};

// spec/tree.py's Trees.
struct Trees {
  int64_t *token_ids, *parents, *depths, *paths;
  int64_t num_nodes, path_len;
};

// The Sampler's settings, by req_index.
struct SamplerSettings {
  const float* temperatures;
  const int64_t* rng_keys;
  const int32_t* top_k;
  const float *top_p, *min_p;
};

// Fills in `seqs` from its req_indexes.
void read_tables(const RequestTables* tables, const SeqState* seqs) {
  for (int64_t s = 0; s < seqs->count; ++s) {
    int64_t req = seqs->req_indexes[s], length = tables->lengths[req], root = length - 1;
    seqs->root_indexes[s] = root;
    seqs->root_ids[s] = tables->tokens_of(req)[root];
    seqs->root_positions[s] = root + tables->position_offsets[req];
    seqs->output_indexes[s] = length - tables->prompt_lengths[req];
    seqs->max_depths[s] = std::max<int64_t>(0, tables->max_lengths[req] - length - 1);
    seqs->adapter_slots[s] = tables->adapter_slots[req];
    const int32_t* pages = tables->pages + req * tables->table_width;
    int32_t* slot = seqs->slots + s * seqs->num_slots;
    for (int64_t index = root; index < root + seqs->num_slots; ++index)
      *slot++ = pages[index / kPageSize] * kPageSize + index % kPageSize;
  }
}

// The tensors of an AttentionMetadata. A chain needs no `paths`, which is then null.
struct TreeMetadata {
  float* cos_sin;
  int32_t *slots, *query_starts, *req_indexes, *lengths, *tree_starts, *paths;
};

// `depths` is [sequences][nodes], and `paths` is [sequences][nodes][path_len]. The nodes take the
// KV slots from `first_slot` on. A root's row of `rope_table` is its position plus `shift`.
void tree_metadata(const SeqState* seqs, const int64_t* depths, const int64_t* paths,
                   int64_t num_nodes, int64_t path_len, int64_t first_slot,
                   const int64_t* positions, int64_t shift, const float* rope_table,
                   int64_t rotary_dim, const TreeMetadata* out) {
  out->query_starts[0] = 0;
  for (int64_t s = 0; s < seqs->count; ++s) {
    int64_t root = seqs->root_indexes[s];
    out->query_starts[s + 1] = (s + 1) * num_nodes;
    out->req_indexes[s] = seqs->req_indexes[s];
    out->tree_starts[s] = out->paths ? root : root + path_len;
    for (int64_t node = 0, row = s * num_nodes; node < num_nodes; ++node, ++row) {
      const float* angles = rope_table + (positions[s] + shift + depths[row]) * rotary_dim;
      std::copy_n(angles, rotary_dim, out->cos_sin + row * rotary_dim);
      out->slots[row] = seqs->slots[s * seqs->num_slots + first_slot + node];
      out->lengths[row] = root + depths[row] + 1;
      for (int64_t i = row * path_len; out->paths && i < (row + 1) * path_len; ++i)
        out->paths[i] = root + paths[i];
    }
  }
}

// spec/tree.py's TreeSearch. Each sequence has room for `capacity` candidates.
struct TreeSearch {
  struct Candidate {
    int32_t token_id;
    float score;  // the sum of the logprobs along its path
    int32_t parent, depth;
  };
  Candidate* candidates;
  int64_t capacity, count;

  // The indexes of a sequence's `k` best candidates in [first, end), ties to the lowest.
  std::vector<int64_t> best(int64_t sequence, int64_t first, int64_t end, int64_t k) const {
    const Candidate* own = candidates + sequence * capacity;
    std::vector<int64_t> order(end - first);
    std::iota(order.begin(), order.end(), first);
    std::stable_sort(order.begin(), order.end(),
                     [=](int64_t a, int64_t b) { return own[a].score > own[b].score; });
    order.resize(k);
    return order;
  }
};

// The nodes that the head runs at one depth, `width` for each sequence.
struct Frontier {
  int64_t *token_ids, *candidate_ids, *depths;
  int64_t* paths;  // the KV slots of a node's ancestors and its own, counted from the root's
  float* states;
  int64_t width, first_slot;
};

void start_trees(const TreeSearch* search, const SeqState* seqs, const Frontier* roots) {
  for (int64_t s = 0; s < seqs->count; ++s) {
    search->candidates[s * search->capacity] = {int32_t(seqs->root_ids[s]), 0, 0, 0};
    roots->token_ids[s] = seqs->root_ids[s];
    roots->candidate_ids[s] = roots->depths[s] = roots->paths[s] = 0;
  }
}

// Adds each frontier node's k best children as candidates, under the target's own sampling noise.
// Column j of the logits is token vocabulary[j]. The logits are overwritten.
void add_children(const TreeSearch* search, const SeqState* seqs, const SamplerSettings* settings,
                  const Frontier* frontier, float* logits, const int32_t* vocabulary,
                  int64_t vocab_size, int64_t k) {
  for_each_row(seqs->count * frontier->width, vocab_size, [=](int64_t row) {
    int64_t s = row / frontier->width, req = seqs->req_indexes[s], depth = frontier->depths[row];
    float *scores = logits + row * vocab_size, temperature = settings->temperatures[req];
    if (temperature != 0) {
      uint64_t key = noise_key(settings->rng_keys[req], seqs->output_indexes[s] + depth);
      perturb_row(scores, temperature, key, vocabulary, scores, vocab_size);
      copy_scaled(scores, temperature, scores, vocab_size);
    }
    std::vector<int64_t> columns(k);
    top_k_row(scores, vocab_size, k, columns.data());
    float total = log_sum_exp_row(scores, vocab_size);
    TreeSearch::Candidate* own = search->candidates + s * search->capacity;
    TreeSearch::Candidate* child = own + search->count + row % frontier->width * k;
    int32_t parent = frontier->candidate_ids[row];
    for (int64_t column : columns) {
      float logprob = scores[column] - total, lowest = std::numeric_limits<float>::lowest();
      logprob = logprob == logprob ? std::clamp(logprob, lowest, 0.0f) : 0;
      *child++ = {vocabulary[column], own[parent].score + logprob, parent, int32_t(depth + 1)};
    }
  });
}

// Makes the best of the children that were just added the next frontier. Each gets its parent's
// row of `states`.
void advance_frontier(const TreeSearch* search, int64_t num_seqs, const Frontier* last, int64_t k,
                      const float* states, int64_t hidden_size, const Frontier* next) {
  int64_t first = search->count, depth = last->depths[0] + 1;
  for (int64_t s = 0, row = 0; s < num_seqs; ++s)
    for (int64_t id : search->best(s, first, first + last->width * k, next->width)) {
      int64_t parent = s * last->width + (id - first) / k, *path = next->paths + row * (depth + 1);
      next->token_ids[row] = search->candidates[s * search->capacity + id].token_id;
      next->candidate_ids[row] = id, next->depths[row] = depth;
      std::copy_n(last->paths + parent * depth, depth, path);
      path[depth] = next->first_slot + row % next->width;
      std::copy_n(states + parent * hidden_size, hidden_size, next->states + row++ * hidden_size);
    }
}

// Keeps each sequence's best candidates. No child scores above its parent, so parents come first.
void finish_trees(const TreeSearch* search, const SeqState* seqs, const Trees* trees) {
  std::vector<int64_t> node_of(search->count);
  for (int64_t s = 0, row = 0; s < seqs->count; ++s) {
    TreeSearch::Candidate* own = search->candidates + s * search->capacity;
    for (int64_t id = 0; id < search->count; ++id)
      if (own[id].depth > seqs->max_depths[s]) own[id].score = -kInfinity;
    for (int64_t id : search->best(s, 0, search->count, trees->num_nodes)) {
      int64_t node = node_of[id] = row % trees->num_nodes, parent = node_of[own[id].parent];
      int64_t depth = own[id].depth, *path = trees->paths + row * trees->path_len;
      trees->token_ids[row] = own[id].score == -kInfinity ? kAbsent : own[id].token_id;
      trees->parents[row] = parent, trees->depths[row++] = depth;
      std::copy_n(path - (node - parent) * trees->path_len, depth, path);
      std::fill(path + depth, path + trees->path_len, node);
    }
  }
}

// runner/verifier.py's SamplerOutput, without logprobs.
struct SamplerOutput {
  int64_t *num_new_tokens, *num_drafts, *nodes, *token_ids;
};

// Samples at each root, and moves to the child that holds the token for as long as there is one.
// Nodes off that path are never sampled. The new tokens are appended to the tables.
void verify_trees(const RequestTables* tables, const SeqState* seqs,
                  const SamplerSettings* settings, const Trees* trees, const float* logits,
                  int64_t vocab_size, const SamplerOutput* out) {
  int64_t num_nodes = trees->num_nodes, path_len = trees->path_len;
  for_each_row(seqs->count, vocab_size, [=](int64_t s) {
    const int64_t* drafts = trees->token_ids + s * num_nodes;
    const int64_t* parents = trees->parents + s * num_nodes;
    int64_t *nodes = out->nodes + s * path_len, *token_ids = out->token_ids + s * path_len;
    int64_t req = seqs->req_indexes[s], count = 0;
    for (int64_t node = 0; node < num_nodes; ++count) {
      const float* row = logits + (s * num_nodes + node) * vocab_size;
      uint64_t key = noise_key(settings->rng_keys[req], seqs->output_indexes[s] + count);
      int64_t token_id =
          sample_row(row, vocab_size, settings->temperatures[req], key, settings->top_k[req],
                     settings->top_p[req], settings->min_p[req]);
      tables->tokens_of(req)[seqs->root_indexes[s] + 1 + count] = token_id;
      nodes[count] = node, token_ids[count] = has_finite_max(row, vocab_size) ? token_id : kNoToken;
      do ++node;
      while (node < num_nodes && (parents[node] != nodes[count] || drafts[node] != token_id));
    }
    std::fill(nodes + count, nodes + path_len, nodes[count - 1]);
    std::fill(token_ids + count, token_ids + path_len, token_ids[count - 1]);
    out->num_new_tokens[s] = count;
    out->num_drafts[s] = num_nodes - 1 - std::count(drafts + 1, drafts + num_nodes, kAbsent);
    if (req != tables->dummy_req_index) tables->lengths[req] += count;
  });
}

}  // namespace
