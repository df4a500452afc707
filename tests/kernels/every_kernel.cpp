// Runs each CPU kernel on fixed inputs, and prints a hash of each result. See test_foreign_builds.py.
#include <cstdio>

#include "delta_net.h"
#include "dispatch.h"
#include "lora.h"
#include "penalties.h"
#include "sampling.h"
#include "trees.h"
#include "window_attention.h"

using Floats = std::vector<float>;

static Floats noise(size_t count, float scale = 1) {
  static uint32_t state = 1;
  Floats values(count);
  for (float& value : values) value = int32_t(state = state * 1664525 + 1013904223) * 0x1p-31f * scale;
  return values;
}

template <typename T>
static void report(const char* name, int storage, const std::vector<T>& values) {
  uint64_t hash = 0;
  for (T value : values) {
    if (!std::isfinite(value)) std::abort();
    hash = (hash ^ load<uint32_t>(&value)) * 0x100000001b3;
  }
  std::printf("%s %d %llx\n", name, storage, static_cast<unsigned long long>(hash));
}

static AnyMatrix matrix(int storage, int64_t columns, int64_t depth) {
  float* bias = (new Floats(noise(columns)))->data();
  AnyMatrix any = {storage, new float[columns * (depth + 64)], new float[columns], bias, columns, depth};
  Floats weight = noise(columns * depth, 0.2f);
  any.visit_plain([&](auto typed) {
    using Storage = std::remove_pointer_t<decltype(typed.lines)>;
    if constexpr (kIsInteger<Storage>) pack_integers(weight.data(), columns, depth, 1, typed);
    else for (size_t i = 0; i < weight.size(); i += 16) Storage::write(typed.lines + i, &weight[i]);
  });
  return any;
}

// A prefill of 37 rows, then a tree of three: a root and two children.
static void decode(int storage, int rotary_dim) {
  const int hidden = 80, heads = 4, kv_heads = 2, head_dim = 32, inner = 144, prompt = 37;
  Floats norm = noise(hidden), qk_norm = noise(2 * head_dim), keys(4 * 16 * kv_heads * head_dim);
  Floats values = keys;
  const int qkv_width = (heads + 2 * kv_heads) * head_dim;
  AnyMatrix qkv = matrix(storage, qkv_width, hidden), output = matrix(storage, hidden, heads * head_dim);
  AnyMatrix gate_up = matrix(storage, 2 * inner, hidden), down = matrix(storage, hidden, inner);
  AnyCache cache = {std::min<int>(storage, kFloat16), keys.data(), values.data(), 1, 4, kv_heads, head_dim};
  int32_t pages[] = {2, 0, 3}, row = 0, paths[] = {37, 37, 37, 38, 37, 39};
  for (int rows : {prompt, 3}) {
    std::vector<int32_t> slots, lengths;
    for (int i = 0, start = rows == 3 ? prompt : 0; i < rows; ++i) {
      slots.push_back(pages[(start + i) / 16] * 16 + (start + i) % 16);
      lengths.push_back(start + 1 + (start ? i > 0 : i));
    }
    int32_t starts[] = {0, rows}, tree = prompt;
    AttentionBatch batch = {starts, &row, pages, lengths.data(), &tree, paths, 1, 3, 2, 0};
    Floats residual = noise(rows * hidden), x = noise(rows * hidden), out = x;
    Floats a(rows * qkv_width), b = a, cos_sin = noise(rows * rotary_dim);
    rms_norm(residual.data(), x.data(), norm.data(), a.data(), rows, hidden, 1e-5f);
    any_linear(&qkv, a.data(), rows, b.data(), kNoEpilogue);
    any_rotate_and_store(&cache, 0, b.data(), cos_sin.data(), rotary_dim, qk_norm.data(), 1e-5f,
                         slots.data(), a.data(), rows, heads);
    any_attention(&cache, 0, a.data(), &batch, heads, b.data());
    any_linear(&output, b.data(), rows, a.data(), kNoEpilogue);
    any_linear(&gate_up, a.data(), rows, b.data(), kSiluMul);
    any_linear(&down, b.data(), rows, out.data(), kNoEpilogue);
    add(out.data(), residual.data(), rows, hidden);
    report("layer", storage, out);
  }
}

// The same batches as `decode`, then a replay of the root and its second child.
static void recur() {
  const int key_heads = 2, heads = 6, key_dim = 32, value_dim = 48, conv_size = 4, prompt = 37;
  const int width = heads * value_dim, channels = 2 * key_heads * key_dim + width;
  Floats recurrent(2 * width * key_dim), history(2 * (conv_size - 1) * channels);
  Floats drafts(3 * (channels + 2 * heads)), conv = noise(conv_size * channels);
  Floats a_log = noise(heads, 3), dt_bias = noise(heads, 3), norm = noise(value_dim);
  StateCache states = {recurrent.data(), history.data(), drafts.data(), 1, 3,
                       key_heads, heads, key_dim, value_dim, conv_size};
  DeltaNetWeights weights = {conv.data(), a_log.data(), dt_bias.data(), norm.data()};
  int32_t tree = prompt, paths[] = {37, 37, 37, 38, 37, 39};
  for (int rows : {prompt, 3}) {
    std::vector<int32_t> lengths;
    std::vector<StateSlots> slots;
    for (int i = 0; i < rows; ++i) {
      lengths.push_back(rows == 3 ? prompt + 1 + (i > 0) : i + 1);
      if (rows == 3) slots.push_back({1, -1, -1, i});
      else slots.push_back({-1, i == rows - 1 ? 1 : -1, i == 15 ? 0 : -1, -1});
    }
    int32_t starts[] = {0, rows};
    AttentionBatch batch = {starts, nullptr, nullptr, lengths.data(), &tree, paths, 1, 0, 2, 0};
    Floats x = noise(rows * (channels + width + 2 * heads), 4), out(rows * width);
    delta_net(x.data(), &weights, 1e-6f, &states, 0, &batch, slots.data(), out.data(), rows);
    report("delta_net", rows, out);
  }
  StateSlots accepted[] = {{1, -1, -1, 0}, {-1, 1, -1, 2}};
  replay_delta_net(&weights, &states, 0, accepted, 1, 2);
  report("states", 0, recurrent), report("states", 1, history);
}

// Neither half of an expert's gate and up is a whole number of panels.
static void mix_experts(int storage) {
  const int rows = 9, experts = 21, k = 3, hidden = 80, inner = 72;
  AnyMatrix gate_up = matrix(storage, experts * 2 * inner, hidden);
  AnyMatrix down = matrix(storage, experts * hidden, inner);
  Floats x = noise(rows * hidden), logits = noise(rows * experts, 4), weights(rows * k);
  Floats gated(rows * k * inner), parts(rows * k * hidden), out(rows * hidden);
  std::vector<int32_t> chosen(rows * k);
  route(logits.data(), chosen.data(), weights.data(), rows, experts, k, storage % 2);
  any_grouped_linear(&gate_up, experts, 2 * inner, x.data(), chosen.data(), rows, k, gated.data(), true);
  any_grouped_linear(&down, experts, hidden, gated.data(), chosen.data(), rows, k, parts.data(), false);
  weighted_sum(parts.data(), weights.data(), out.data(), rows, k, hidden);
  sigmoid_mul(x.data(), logits.data(), 1, out.data(), rows, hidden);
  sigmoid_mul(x.data(), out.data(), hidden, nullptr, rows, hidden);
  report("experts", storage, out), report("sigmoid_mul", storage, x);
}

template <typename Storage>
static Floats float_lines(size_t count, float scale) {
  Floats values = noise(count, scale), lines(count);
  for (size_t i = 0; i < count; i += 16) Storage::write(reinterpret_cast<Storage*>(lines.data()) + i, &values[i]);
  return lines;
}

static std::vector<uint8_t> random_bytes(size_t count, int limit) {
  std::vector<uint8_t> bytes;
  for (float value : noise(count)) bytes.push_back(int(std::fabs(value) * 65536) % limit);
  return bytes;
}

static void multiply_codes(CodeType code_type, int storage, int64_t group_size, StorageType scale_type) {
  const int columns = 112, depth = 203, groups = ceil_div(depth, group_size);
  auto codes = random_bytes(columns * depth, code_type == kInt4Codes ? 16 : 256);
  auto zero_points = random_bytes(columns * groups, 256);
  auto lines_of = scale_type == kFloat32 ? float_lines<Float32> : scale_type == kFloat16 ? float_lines<Float16> : float_lines<BFloat16>;
  Floats lines(columns * 64), bias = noise(columns), scales = lines_of(columns * groups, 0.01f);
  AnyMatrix weights = {storage, lines.data(), scales.data(), bias.data(), columns, depth, code_type,
                       group_size, scale_type, group_size == 64 ? nullptr : zero_points.data()};
  pack_codes(codes.data(), columns, depth, 1, weights.quantized());
  for (int rows : {1, 2, 3, 23}) {
    Floats out(rows * columns);
    any_linear(&weights, noise(rows * depth).data(), rows, out.data(), kNoEpilogue);
    report("codes", code_type, out);
  }
}

template <typename Storage>
static void adapt(StorageType storage) {
  const int rows = 12, depth = 75, a_size = 64 * depth, b_size = 160 * 20;
  int64_t part_sizes[] = {108, 37};
  int32_t ranks[] = {20, 3, 0, 16}, slots[rows] = {1, -1, 0, 1};
  Floats a = float_lines<Storage>(2 * a_size, 0.1f), b = float_lines<Storage>(2 * b_size, 0.2f);
  Floats scales = noise(4), x = noise(rows * depth), out = noise(rows * 145), joined(rows * (145 + depth));
  LoraSlots lora = {storage, a.data(), b.data(), a_size, b_size, ranks, scales.data(), 2, 2, depth};
  add_lora(&lora, part_sizes, out.data(), x.data(), slots, rows);
  ConcatPart parts[] = {{out.data(), 145}, {x.data(), depth}};
  concat(parts, 2, joined.data(), rows, 145 + depth);
  report("lora", storage, joined);
}

int main() {
  for (int storage : {kFloat32, kBFloat16, kFloat16, kInt16, kInt8}) {
    AnyMatrix weights = matrix(storage, 112, 203);
    for (int rows : {1, 2, 3, 4, 5, 6, 101}) {
      Floats out(rows * 112);
      any_linear(&weights, noise(rows * 203).data(), rows, out.data(), kNoEpilogue);
      report("linear", storage, out);
    }
    decode(storage, 32);
  }
  for (Epilogue activation : {kGelu, kGeluTanh, kQuickGelu}) {
    Floats x = noise(3 * 77, 6);
    activate(x.data(), 3, 77, activation);
    report("activate", activation, x);
  }
  Floats unnormed = noise(3 * 77, 2), normed = unnormed, norm = noise(2 * 77);
  layer_norm(unnormed.data(), norm.data(), norm.data() + 77, normed.data(), 3, 77, 1e-6f);
  report("layer_norm", 0, normed);
  int32_t windows[] = {0, 5, 55};
  Floats attended(55 * 2 * 72), qkv = noise(3 * attended.size()), rotation = noise(55 * 72);
  varlen_attention<Float32>(qkv.data(), rotation.data(), windows, 2, 2, 72, attended.data(), 0, 1);
  report("windows", 0, attended);
  varlen_attention<Int16>(qkv.data(), rotation.data(), windows, 2, 2, 72, attended.data(), 0, 1);
  report("windows", kInt16, attended);

  const int rows = 3, width = 1003;
  Floats logits = noise(rows * width, 4), perturbed = logits, sums(rows);
  float temperatures[] = {0, 0.6f, 1}, top_p[] = {1, 1, 0.9f}, min_p[] = {0, 0.01f, 0};
  int64_t rng_keys[] = {1, 2, 3};
  int32_t output_indexes[] = {4, 5, 6}, most[] = {0, 50, 0};
  std::vector<int32_t> ids(width);
  for (int i = 0; i < width; ++i) ids[i] = 3 * i;
  std::vector<int64_t> tokens(rows), best(rows * 5);
  sample(logits.data(), {temperatures, rng_keys, output_indexes}, most, top_p, min_p, tokens.data(), rows, width);
  perturb(logits.data(), {temperatures, rng_keys, output_indexes}, ids.data(), perturbed.data(), rows, width);
  log_sum_exp(logits.data(), sums.data(), rows, width);
  top_k(logits.data(), best.data(), rows, width, 5);
  report("sample", 0, tokens), report("perturb", 0, perturbed);
  report("log_sum_exp", 0, sums), report("top_k", 0, best);

  std::vector<int32_t> states(2 * width);
  for (int i = 0; i < 2 * width; ++i) states[i] = i % 23;
  Floats biases = noise(2 * width);
  int64_t state_indexes[] = {1, 0, 1}, drafts[] = {5, 5, 1002, -1, -1, -1}, masked_rows[] = {2, 0};
  float repetition[] = {1.3f, 1, 0.7f};
  int32_t bans_stops[] = {0, 1, 0};
  Penalties penalties = {states.data(), biases.data(), state_indexes, repetition, temperatures, top_p, bans_stops, drafts, 2};
  apply_penalties(logits.data(), &penalties, rows, width);
  apply_bitmask(logits.data(), masked_rows, reinterpret_cast<uint32_t*>(biases.data()), 2, 32, width);
  for (float& logit : logits) logit = std::max(logit, -1e9f);
  report("penalties", 0, logits);

  decode(kFloat32, 12);
  recur();
  for (int storage : {kFloat32, kBFloat16, kFloat16, kInt16, kInt8}) mix_experts(storage);
  for (CodeType code_type : {kInt4Codes, kInt8Codes, kFp8Codes})
    for (int storage : {kFloat32, kInt16}) {
      if (code_type == kFp8Codes && storage == kInt16) continue;
      multiply_codes(code_type, storage, 32, kBFloat16);
      multiply_codes(code_type, storage, 64, kFloat32);
      multiply_codes(code_type, storage, 128, kFloat16);
    }
  adapt<Float32>(kFloat32), adapt<Float16>(kFloat16);
}
