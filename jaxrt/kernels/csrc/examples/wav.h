/* Reads and writes whole WAV files. Each function returns NULL, or what is wrong. */
#ifndef WAV_H
#define WAV_H

#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  float* samples; /* One channel after another, between -1 and 1. */
  size_t length;  /* Of one channel. */
  uint32_t channels, rate;
  int is_float; /* Whether the file holds floats. If not, it is written with 16 bits. */
} wav;

static uint64_t wav_number(const unsigned char* bytes, int count) {
  uint64_t number = 0;
  while (count--) number = number << 8 | bytes[count];
  return number;
}

static float wav_sample(const unsigned char* bytes, int width, int is_float) {
  const uint64_t bits = wav_number(bytes, width), half = (uint64_t)1 << (8 * width - 1);
  const union { uint64_t bits; double value; } wide = {bits};
  const union { uint32_t bits; float value; } narrow = {(uint32_t)bits};
  if (is_float) return width == 8 ? (float)wide.value : narrow.value;
  return (float)((double)(width == 1 ? bits : bits ^ half) / half - 1); /* Only 8 bits are unsigned. */
}

static const char* wav_parse(const unsigned char* file, size_t size, wav* sound) {
  if (size < 12 || memcmp(file, "RIFF", 4) || memcmp(file + 8, "WAVE", 4)) return "it is not a RIFF WAV file. Convert it to one";
  const unsigned char *format = NULL, *data = NULL;
  size_t format_bytes = 0, data_bytes = 0;
  for (size_t at = 12; at + 8 <= size && !(format && data);) {
    const int is_data = !memcmp(file + at, "data", 4);
    size_t bytes = wav_number(file + at + 4, 4);
    /* A program that writes to a pipe cannot go back to the header, and states about the largest size. */
    if (bytes > size - at - 8 && !(is_data && bytes >= 0x7F000000)) return "it is cut short. Copy it again";
    if (bytes > size - at - 8) bytes = size - at - 8;
    if (is_data) data = file + at + 8, data_bytes = bytes;
    if (!memcmp(file + at, "fmt ", 4)) format = file + at + 8, format_bytes = bytes;
    at += 8 + bytes + bytes % 2;
  }
  if (format_bytes < 16 || !data) return "it lacks its format or its samples. Save it again";

  const int is_extensible = wav_number(format, 2) == 0xFFFE && format_bytes >= 40;
  const int tag = wav_number(format + (is_extensible ? 24 : 0), 2), width = (wav_number(format + 14, 2) + 7) / 8;
  sound->channels = wav_number(format + 2, 2), sound->rate = wav_number(format + 4, 4), sound->is_float = tag == 3;
  if (!(tag == 1 && width >= 1 && width <= 4) && !(tag == 3 && (width == 4 || width == 8))) {
    return "its samples are neither plain integers nor floats. Convert it to 16-bit PCM";
  }
  const size_t stride = sound->channels * width;
  if (!stride || !sound->rate || stride != wav_number(format + 12, 2)) return "its header is wrong. Save it again";
  if (!(sound->length = data_bytes / stride)) return "it has no samples, or a header that was never finished. Save it again";
  if (!(sound->samples = calloc(sound->length * sound->channels, sizeof(float)))) return strerror(ENOMEM);
  for (size_t i = 0; i < sound->length * sound->channels; ++i) {
    const float sample = wav_sample(data + i * width, width, sound->is_float);
    if (!isfinite(sample)) return "it has NaN or infinite samples. Save it again";
    sound->samples[i % sound->channels * sound->length + i / sound->channels] = sample;
  }
  return NULL;
}

static const char* wav_read(const char* path, wav* sound) {
  FILE* file = fopen(path, "rb");
  if (!file) return strerror(errno);
  unsigned char *bytes = NULL, *more;
  size_t size = 0, room = 0;
  while (size == room && (more = realloc(bytes, room = 2 * room + 65536))) {
    bytes = more;
    size += fread(bytes + size, 1, room - size, file);
  }
  const char* problem = feof(file) ? wav_parse(bytes, size, sound) : strerror(errno);
  fclose(file);
  free(bytes);
  return problem;
}

static void wav_put(FILE* file, uint32_t number, int count) {
  for (; count--; number >>= 8) putc(number & 255, file);
}

/* Counts in `clipped` the samples that 16 bits cannot hold. */
static const char* wav_write(const char* path, const wav* sound, size_t* clipped) {
  const uint32_t width = sound->is_float ? 4 : 2, stride = sound->channels * width;
  const size_t count = sound->length * sound->channels;
  if (count > (UINT32_MAX - 36) / width || stride > 0xFFFF) return "it is too large for a WAV file. Split the input";
  for (size_t i = 0; i < count; ++i) {
    if (!isfinite(sound->samples[i])) return "the model gave NaN or infinite samples";
  }
  FILE* file = fopen(path, "wb");
  if (!file) return strerror(errno);
  fputs("RIFF", file), wav_put(file, 36 + count * width, 4), fputs("WAVEfmt ", file), wav_put(file, 16, 4);
  wav_put(file, sound->is_float ? 3 : 1, 2), wav_put(file, sound->channels, 2), wav_put(file, sound->rate, 4);
  wav_put(file, sound->rate * stride, 4), wav_put(file, stride, 2), wav_put(file, 8 * width, 2);
  fputs("data", file), wav_put(file, count * width, 4);
  for (size_t i = 0; i < count; ++i) {
    const union { float value; uint32_t bits; } x = {sound->samples[i % sound->channels * sound->length + i / sound->channels]};
    *clipped += !sound->is_float && fabsf(x.value) > 1;
    wav_put(file, sound->is_float ? x.bits : (uint32_t)lrintf(fmaxf(-32768, fminf(32767, x.value * 32768))), width);
  }
  const int has_failed = ferror(file);
  return fclose(file) || has_failed ? strerror(errno) : NULL;
}

#endif
