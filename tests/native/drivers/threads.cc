// threads CASE...    Many threads share each bundle. Some of their sessions have threads of their own.
#include <thread>

#include "play.h"

int main(int count, char** paths) {
  CHECK(count > 1);
  for (int i = 1; i < count; ++i) {
    const Case given(paths[i]);
    jaxrt_bundle* bundle;
    OK(jaxrt_open(given.bundle_path.c_str(), &bundle));
    std::vector<std::thread> users;
    for (int threads : {1, 1, 1, 2, 3, 4}) {
      jaxrt_session* holder;
      OK(jaxrt_start(bundle, threads, &holder));
      users.emplace_back([=, &given] {
        // Each thread has an error of its own.
        jaxrt_session* none;
        CHECK(jaxrt_start(bundle, -threads, &none) == JAXRT_BAD_INPUT);
        const std::string error = jaxrt_last_error();
        CHECK(error.find("not " + std::to_string(-threads)) != error.npos);
        play(bundle, given, threads);
        jaxrt_stop(holder);
      });
    }
    jaxrt_close(bundle);  // The last session to stop frees it.
    for (std::thread& user : users) user.join();
    std::printf("%s: %zu threads agree\n", given.name(), users.size());
  }
}
