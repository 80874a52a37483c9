// replay CASE...    Each bundle gives its model's results on this processor.
#include "play.h"

int main(int count, char** paths) {
  CHECK(count > 1);
  for (int i = 1; i < count; ++i) {
    const Case given(paths[i]);
    jaxrt_bundle* bundle;
    OK(jaxrt_open(given.bundle_path.c_str(), &bundle));
    OK(jaxrt_verify(bundle));
    int calls = play(bundle, given, 1);

    // A failed check is an exception inside the library, and a port may lose those.
    const Words words = read_words(given.bundle_path);
    jaxrt_bundle* cut;
    CHECK(jaxrt_open_memory(words.data(), 8 * words.size() - 8, &cut) == JAXRT_BAD_FILE);
#if defined(__EMSCRIPTEN__)
    jaxrt_session* session;
    CHECK(jaxrt_start(bundle, 2, &session) == JAXRT_NO_MEMORY);
#else
    calls += play(bundle, given, 3);
#endif
    std::printf("%s: %d calls agree\n", given.name(), calls);
    jaxrt_close(bundle);
  }
}
