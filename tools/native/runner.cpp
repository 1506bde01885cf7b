// Runs CPU jobs that arrive on standard input. This lets the op tests reach kernels that were built
// for another architecture, or with a sanitizer that Python cannot load.
//
// A request is the job's words, then each array as its bytes and the place of its first element.
// The reply is whether the job may have met a fault, then each array's bytes.
#include <cstdio>

#include "cpu/levels.h"
#include "cpu/parallel.h"
#include "testing/wire.h"

namespace {

template <typename T>
void receive(T* items, size_t count) {
  if (count > 0 && std::fread(items, sizeof(T), count, stdin) != count) std::exit(0);
}

int64_t receive_number() {
  int64_t number;
  receive(&number, 1);
  return number;
}

template <typename T>
std::vector<T> receive_list() {
  std::vector<T> items(receive_number());
  receive(items.data(), items.size());
  return items;
}

}  // namespace

int main() {
  for (;;) {
    mi::cpu::set_thread_count(int(receive_number()));
    std::vector<int64_t> words = receive_list<int64_t>();
    std::vector<std::vector<char>> arrays(receive_number());
    std::vector<char*> firsts;
    for (std::vector<char>& bytes : arrays) {
      bytes = receive_list<char>();
      firsts.push_back(bytes.data() + receive_number());
    }
    std::putchar(mi::cpu::kernels().run(mi::wire::decode(words.data(), firsts.data())));
    for (std::vector<char>& bytes : arrays) {
      if (!bytes.empty()) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    }
    std::fflush(stdout);
  }
}
