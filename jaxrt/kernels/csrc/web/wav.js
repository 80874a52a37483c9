// WAV files. A browser's own decoder would resample them, and a model needs the rate that it was trained at.

const PCM = 1, FLOAT = 3, EXTENSIBLE = 0xfffe;

const READERS = {
  [`${PCM}/16`]: (view, at) => view.getInt16(at, true) / 2 ** 15,
  [`${PCM}/24`]: (view, at) => (view.getInt8(at + 2) * 2 ** 16 + view.getUint16(at, true)) / 2 ** 23,
  [`${PCM}/32`]: (view, at) => view.getInt32(at, true) / 2 ** 31,
  [`${FLOAT}/32`]: (view, at) => view.getFloat32(at, true),
};

/** Gives { rate, samples }, where `samples` is the mean of the channels. */
export function readWav(buffer) {
  const tag = (at) => String.fromCharCode(...new Uint8Array(buffer.slice(at, at + 4)));
  const chunks = new Map();
  for (let at = 12; tag(0) === "RIFF" && tag(8) === "WAVE" && at + 8 <= buffer.byteLength; ) {
    const size = new DataView(buffer).getUint32(at + 4, true);
    chunks.set(tag(at), new DataView(buffer, at + 8, Math.min(size, buffer.byteLength - at - 8)));
    at += 8 + size + (size % 2);
  }
  const format = chunks.get("fmt "), data = chunks.get("data");
  if (!data || !format || format.byteLength < 16) throw new Error("the sound is not a WAV file.");
  const [kind, channels, bits] = [0, 2, 14].map((at) => format.getUint16(at, true));
  const encoding = kind === EXTENSIBLE && format.byteLength >= 26 ? format.getUint16(24, true) : kind;
  const read = READERS[`${encoding}/${bits}`];
  if (!read || !channels) throw new Error("the WAV file must have 16, 24 or 32-bit integers, or float32.");
  const samples = new Float32Array(Math.floor(data.byteLength / ((channels * bits) / 8)));
  for (let i = 0; i < samples.length * channels; i++) {
    samples[Math.floor(i / channels)] += read(data, (i * bits) / 8) / channels;
  }
  return { rate: format.getUint32(4, true), samples };
}

/** A file of one channel of floats. */
export function writeWav(rate, samples) {
  const bytes = samples.byteLength;
  const words = (...numbers) => new Uint32Array(numbers);
  const format = [new Uint16Array([FLOAT, 1]), words(rate, 4 * rate), new Uint16Array([4, 32])];
  const parts = ["RIFF", words(36 + bytes), "WAVEfmt ", words(16), ...format, "data", words(bytes), samples];
  return new Blob(parts, { type: "audio/wav" });
}
