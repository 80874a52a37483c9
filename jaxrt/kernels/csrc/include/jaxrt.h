/* jaxrt: runs a bundle, the one file that `plan.bundle(path)` writes, with no Python and no JAX.
 *
 *     jaxrt_bundle* bundle;
 *     jaxrt_session* session;
 *     if (jaxrt_open("model.jaxrt", &bundle) || jaxrt_start(bundle, 1, &session)) puts(jaxrt_last_error());
 *
 *     jaxrt_tensor x = {.data = in, .bytes = sizeof in, .dtype = JAXRT_F32, .rank = 2, .shape = {1, 256}};
 *     jaxrt_tensor y = {.data = out, .bytes = sizeof out};
 *     jaxrt_push(session, &x, &y);     y.shape says how many frames came out
 *     jaxrt_flush(session, &y);        the rest
 *
 *     jaxrt_stop(session);
 *     jaxrt_close(bundle);
 *
 * Errors. A function that can fail returns JAXRT_OK or a status, and then leaves its session as it was.
 * A handle that it would have given is NULL, and an output's data may have been written to.
 * The library never aborts, throws or prints.
 *
 * Threads. One bundle serves any number of sessions, on any threads. A session takes one call at a time.
 * After fork(2), the child must leave alone any session that has threads of its own.
 *
 * Real time. In a session with one thread, jaxrt_run, jaxrt_push, jaxrt_push_last and jaxrt_flush allocate
 * nothing, take no lock and make no system call. The floating-point mode is as it was when they return.
 * Weights are mapped, so the first call that reads one may wait for the disk: jaxrt_verify reads them all.
 * In a library loaded by dlopen, a thread's first error may allocate room for its text. To do that ahead
 * of time, call jaxrt_last_error on the thread.
 *
 * Trust. A bundle is data. It is checked when it opens, and cannot reach outside its own buffers.
 * It can still ask for much memory, or loop for long.
 */
#ifndef JAXRT_H
#define JAXRT_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define JAXRT_API __attribute__((visibility("default")))
#else
#define JAXRT_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  JAXRT_OK = 0,
  JAXRT_BAD_FILE = 1,  /* A bundle or a state is missing, cut, damaged, newer, or of another model. */
  JAXRT_BAD_INPUT = 2, /* An argument does not fit, or the stream is full or has ended. */
  JAXRT_NO_ROOM = 3,   /* An output needs more than its `bytes`. */
  JAXRT_NO_MEMORY = 4  /* The system gave no more memory, or no more threads. */
} jaxrt_status;

/* A bool is one byte, 0 or 1. A complex number is its real part and then its imaginary part.
 * A random key is its JAXRT_U32 data, on a last axis. */
typedef enum {
  JAXRT_F32 = 1, JAXRT_F64, JAXRT_F16, JAXRT_BF16, JAXRT_BOOL,
  JAXRT_I8, JAXRT_I16, JAXRT_I32, JAXRT_I64, JAXRT_U8, JAXRT_U16, JAXRT_U32, JAXRT_U64,
  JAXRT_C64, JAXRT_C128
} jaxrt_dtype;

/* A dense array, last axis first to vary. It needs no alignment, and is not kept after the call.
 * For an input, set every field. For an output, set `data` and `bytes`, its room: the call sets the rest. */
typedef struct {
  void* data;
  size_t bytes;
  jaxrt_dtype dtype;
  int rank;
  int64_t shape[8];
} jaxrt_tensor;

/* What an input or an output is like. */
typedef struct {
  const char* name; /* It lasts as long as the bundle. */
  jaxrt_dtype dtype;
  int rank;
  int64_t shape[8]; /* On the time axis, the frames in one pulse. */
  int time_axis;    /* -1 if it has none. */
  int64_t delay;    /* For an output of a stream, how many of its frames it lags behind. */
} jaxrt_port;

typedef struct jaxrt_bundle jaxrt_bundle;
typedef struct jaxrt_session jaxrt_session;

/* Why this thread's last failed call failed, and a way out. It lasts until the next one fails. */
JAXRT_API const char* jaxrt_last_error(void);

/* ---- Bundles ---- */

/* Maps a file. Do not write to it while it is open; to put another in its place, rename. */
JAXRT_API jaxrt_status jaxrt_open(const char* path, jaxrt_bundle** bundle);

/* Reads weights where they lie, so `data` must stay until jaxrt_close, and be aligned to 8 bytes.
 * It is fastest if aligned to 64. */
JAXRT_API jaxrt_status jaxrt_open_memory(const void* data, size_t bytes, jaxrt_bundle** bundle);

/* Reads all the weights, and compares their checksum. Opening checks everything else. */
JAXRT_API jaxrt_status jaxrt_verify(const jaxrt_bundle* bundle);

/* Lets go of a bundle, which lasts until its sessions have stopped. NULL is ignored. */
JAXRT_API void jaxrt_close(jaxrt_bundle* bundle);

/* The instruction set in use: "avx512", "avx2", or "portable", which has the vectors of SSE2, NEON or
 * WebAssembly. The environment variable JAXRT_KERNELS may name a narrower one before a bundle opens. */
JAXRT_API const char* jaxrt_instructions(const jaxrt_bundle* bundle);

/* JSON: the signature, how inputs and outputs nest, and the metadata that the bundle was given. */
JAXRT_API const char* jaxrt_notes(const jaxrt_bundle* bundle);

/* For a stream, how far one pulse advances its time symbol. 0 for a bundle that takes turns. */
JAXRT_API int64_t jaxrt_pulse(const jaxrt_bundle* bundle);

JAXRT_API int jaxrt_input_count(const jaxrt_bundle* bundle);
JAXRT_API int jaxrt_output_count(const jaxrt_bundle* bundle);

/* A bundle has a variant for each set of sizes that it was made for. The inputs' shapes choose one. */
JAXRT_API int jaxrt_variant_count(const jaxrt_bundle* bundle);

JAXRT_API jaxrt_status jaxrt_input(const jaxrt_bundle* bundle, int variant, int index, jaxrt_port* port);
JAXRT_API jaxrt_status jaxrt_output(const jaxrt_bundle* bundle, int variant, int index, jaxrt_port* port);

/* Enough room for an output in any variant: for a turn, or for a flush or a push of up to `length`, in units
 * of the time symbol. 0 if an argument is wrong, or the room would not fit a size_t. */
JAXRT_API size_t jaxrt_output_bytes(const jaxrt_bundle* bundle, int index, int64_t length);

/* ---- Sessions ---- */

/* Allocates all that the session will need. `threads`, from 1 to 64, counts the caller's. */
JAXRT_API jaxrt_status jaxrt_start(jaxrt_bundle* bundle, int threads, jaxrt_session** session);

/* A new session that carries on from where this one stands. */
JAXRT_API jaxrt_status jaxrt_fork(const jaxrt_session* session, jaxrt_session** fork);

/* Goes back to the initial state. */
JAXRT_API jaxrt_status jaxrt_reset(jaxrt_session* session);

/* Frees a session. NULL is ignored. */
JAXRT_API void jaxrt_stop(jaxrt_session* session);

/* Runs one turn. `inputs` and `outputs` are arrays of tensors, flat, in the plan's order. */
JAXRT_API jaxrt_status jaxrt_run(jaxrt_session* session, const jaxrt_tensor* inputs, jaxrt_tensor* outputs);

/* Takes any number of frames, and gives the output frames that are now final, maybe none.
 * For an input without a time axis, a null `data` means "as before". Outputs must not overlap inputs. */
JAXRT_API jaxrt_status jaxrt_push(jaxrt_session* session, const jaxrt_tensor* inputs, jaxrt_tensor* outputs);

/* Gives only the `last` newest of those frames, and skips the work that only the others need. */
JAXRT_API jaxrt_status jaxrt_push_last(jaxrt_session* session, const jaxrt_tensor* inputs,
                                       jaxrt_tensor* outputs, int64_t last);

/* Gives the frames that are still owed. The stream has then ended, until jaxrt_reset. */
JAXRT_API jaxrt_status jaxrt_flush(jaxrt_session* session, jaxrt_tensor* outputs);

/* How much of the time symbol a stream has been given. */
JAXRT_API int64_t jaxrt_frames(const jaxrt_session* session);

/* ---- State as bytes, which a live plan in Python reads and writes too ---- */

/* How many bytes jaxrt_save_state would write now. */
JAXRT_API size_t jaxrt_state_bytes(const jaxrt_session* session);

JAXRT_API jaxrt_status jaxrt_save_state(const jaxrt_session* session, void* data, size_t room);

/* Refuses a state of another model, or of other weights. */
JAXRT_API jaxrt_status jaxrt_restore_state(jaxrt_session* session, const void* data, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
