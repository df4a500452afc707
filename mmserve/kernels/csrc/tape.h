// Replays a recorded list of kernel calls, as a CUDA graph does. kernels/tape.py records them.
#pragma once

#include <utility>
#include <vector>

#include "threads.h"

namespace {

// Every argument of a kernel travels as one word: an integer, an address or the bits of a double.
using Word = int64_t;

template <typename T>
T from_word(Word word) {
  if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(word);
  else if constexpr (std::is_floating_point_v<T>) return bit_cast<double>(word);
  else return static_cast<T>(word);
}

// A function with its type erased, so that Python and a tape can call any kernel in the same way.
class Kernel {
 public:
  template <typename... Parameters>
  explicit Kernel(void (*function)(Parameters...))
      : num_parameters(sizeof...(Parameters)),
        function_(reinterpret_cast<Erased>(function)),
        invoke_([](Erased erased, const Word* arguments) {
          invoke(reinterpret_cast<void (*)(Parameters...)>(erased), arguments,
                 std::index_sequence_for<Parameters...>{});
        }) {
    static constexpr char kFormat[] = {(std::is_floating_point_v<Parameters> ? 'd' : 'q')..., 0};
    static_assert(sizeof...(Parameters) <= kMaxParameters);
    format = kFormat;
  }

  void operator()(const Word* arguments) const { invoke_(function_, arguments); }

  static constexpr int kMaxParameters = 24;
  const int num_parameters;
  const char* format;  // one letter for each parameter, as in Python's struct module

 private:
  using Erased = void (*)();

  template <typename... Parameters, size_t... kIndexes>
  static void invoke(void (*function)(Parameters...), const Word* arguments,
                     std::index_sequence<kIndexes...>) {
    function(from_word<Parameters>(arguments[kIndexes])...);
  }

  Erased function_;
  void (*invoke_)(Erased, const Word*);
};

// Says how to compute one word of a tape. The sources are those of tape.py's _Source.
struct Operand {
  enum Source : int64_t {
    kConstant,  // the value itself
    kInput,     // the input with this index
    kScratch,   // the address of a buffer that starts this many bytes per token into the scratch
    kStruct,    // the address of the word with this index
  } source;
  int64_t value;
};

// The words are a list of calls, each a Kernel's address and its arguments, then a zero, and then
// the structs that the calls point to. `scratch_width` is in bytes per token.
void replay(const Operand* operands, int64_t count, const Word* inputs, int64_t num_tokens,
            int64_t scratch_width) {
  thread_local Scratch scratch;
  thread_local std::vector<Word> storage;
  Word buffers = reinterpret_cast<Word>(scratch.floats(num_tokens * scratch_width / sizeof(float)));
  storage.resize(count);
  Word* words = storage.data();
  for (int64_t i = 0; i < count; ++i) {
    auto [source, value] = operands[i];
    switch (source) {
      case Operand::kConstant: words[i] = value; break;
      case Operand::kInput: words[i] = inputs[value]; break;
      case Operand::kScratch: words[i] = buffers + value * num_tokens; break;
      case Operand::kStruct: words[i] = reinterpret_cast<Word>(words + value); break;
    }
  }
  while (const Kernel* kernel = from_word<const Kernel*>(*words)) {
    (*kernel)(words + 1);
    words += 1 + kernel->num_parameters;
  }
}

}  // namespace
