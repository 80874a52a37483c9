/* denoise BUNDLE IN.wav OUT.wav [--time]
 *
 * Streams each channel of a WAV file, a pulse at a time, through the bundle of a model from samples to
 * samples, such as GTCRN's `enhance`. With --time it prints the time of a frame and its peak memory. */
#define _POSIX_C_SOURCE 200809L
#include <jaxrt.h>
#include <time.h>

#include "wav.h"

static void stop_if(const char* problem, const char* subject) {
  if (problem) fprintf(stderr, "error: %s: %s.\n", subject, problem), exit(1);
}

static void check(jaxrt_status status) {
  if (status != JAXRT_OK) fprintf(stderr, "error: %s\n", jaxrt_last_error()), exit(1);
}

static int is_one_channel(const jaxrt_port* port) {
  for (int axis = 0; axis < port->rank; ++axis) {
    if (axis != port->time_axis && port->shape[axis] != 1) return 0;
  }
  return port->dtype == JAXRT_F32 && port->time_axis >= 0;
}

static void find_ports(const jaxrt_bundle* bundle, const char* path, jaxrt_port* in, jaxrt_port* out) {
  for (int variant = 0; variant < jaxrt_variant_count(bundle); ++variant) {
    if (jaxrt_input_count(bundle) != 1 || jaxrt_output_count(bundle) != 1) break;
    check(jaxrt_input(bundle, variant, 0, in));
    check(jaxrt_output(bundle, variant, 0, out));
    if (is_one_channel(in) && is_one_channel(out)) return;
  }
  stop_if("it is not a stream from samples to samples. Bundle a pulsed plan of f32[1,N]", path);
}

/* A model gives nonsense at another rate than its own. `jaxrt bundle` notes that of the config. */
static void check_rate(const jaxrt_bundle* bundle, const char* path, unsigned long rate) {
  const char* noted = strstr(jaxrt_notes(bundle), "\"sample_rate\":");
  unsigned long wanted;
  if (!noted || sscanf(strchr(noted, ':') + 1, "%lu", &wanted) != 1) {
    fprintf(stderr, "note: the bundle names no sample_rate, so it is taken to be the file's %lu Hz.\n", rate);
  } else if (rate != wanted) {
    fprintf(stderr, "error: %s: it is at %lu Hz, and the model takes %lu Hz. Resample it.\n", path, rate, wanted);
    exit(1);
  }
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Linux alone tells it apart from that of the parent process. */
static void print_peak_memory(void) {
  FILE* status = fopen("/proc/self/status", "r");
  char line[256];
  for (long kibibytes; status && fgets(line, sizeof line, status);) {
    if (sscanf(line, "VmHWM: %ld", &kibibytes) == 1) printf("peak memory %.2f MB\n", kibibytes * 1024e-6);
  }
  if (status) fclose(status);
}

int main(int argc, char** argv) {
  if (argc != 4 && !(argc == 5 && !strcmp(argv[4], "--time"))) {
    return fputs("usage: denoise BUNDLE IN.wav OUT.wav [--time]\n", stderr), 2;
  }
  jaxrt_bundle* bundle;
  jaxrt_session* session;
  jaxrt_port in, out;
  wav noisy;
  check(jaxrt_open(argv[1], &bundle));
  find_ports(bundle, argv[1], &in, &out);
  stop_if(wav_read(argv[2], &noisy), argv[2]);
  check_rate(bundle, argv[2], noisy.rate);
  check(jaxrt_start(bundle, 1, &session));

  /* Room for all that a channel's pushes give, and then its flush. */
  const size_t room = jaxrt_output_bytes(bundle, 0, noisy.length) + jaxrt_output_bytes(bundle, 0, 0);
  const size_t frame = in.shape[in.time_axis];
  wav clean = noisy;
  clean.rate = (uint64_t)noisy.rate * out.shape[out.time_axis] / frame;
  stop_if((clean.samples = calloc(noisy.channels, room)) ? NULL : strerror(ENOMEM), argv[3]);

  jaxrt_tensor x = {.dtype = JAXRT_F32, .rank = in.rank};
  memcpy(x.shape, in.shape, sizeof x.shape);
  size_t made = 0, pushes = 0, clipped = 0;
  const double start = now();
  for (size_t channel = 0; channel < noisy.channels; ++channel) {
    check(jaxrt_reset(session));
    for (size_t at = 0, count = 1; count > 0; at += count) {
      count = noisy.length - at < frame ? noisy.length - at : frame;
      x.data = noisy.samples + channel * noisy.length + at;
      x.bytes = count * sizeof(float), x.shape[in.time_axis] = count;
      jaxrt_tensor y = {.data = clean.samples + made, .bytes = noisy.channels * room - made * sizeof(float)};
      check(count > 0 ? jaxrt_push(session, &x, &y) : jaxrt_flush(session, &y));
      made += y.shape[out.time_axis], pushes += count > 0;
    }
  }
  const double seconds = now() - start;

  clean.length = made / noisy.channels;
  stop_if(wav_write(argv[3], &clean, &clipped), argv[3]);
  if (clipped) fprintf(stderr, "note: clipped %zu samples to fit 16 bits.\n", clipped);
  if (argc == 5) {
    printf("%zu frames of %zu samples on %s: %.2f us a frame, real-time factor %.3g\n", pushes, frame,
           jaxrt_instructions(bundle), 1e6 * seconds / pushes, seconds * noisy.rate / noisy.length);
    print_peak_memory();
  }
  jaxrt_stop(session);
  jaxrt_close(bundle);
  free(noisy.samples);
  free(clean.samples);
  return 0;
}
