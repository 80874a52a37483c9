// Runs a bundle in a browser, through the C interface of include/jaxrt.h.
//
//   const bundle = await open(await (await fetch("model.jaxrt")).arrayBuffer());
//   const stream = bundle.session();
//   const [out] = stream.push({ data: samples, shape: [1, samples.length] });
//   const [rest] = stream.flush();
//   stream.stop();
//
// A tensor is { data, shape }, where `data` is a typed array. A failed call throws an Error, and changes
// nothing. Each bundle has a WebAssembly memory of its own, which is collected with it.
import instantiate from "./engine.js";

// In the order of jaxrt_dtype, which starts at 1. A 16-bit float is its bits, and a complex number is a pair.
const DTYPES = [
  ["float32", Float32Array], ["float64", Float64Array], ["float16", Uint16Array], ["bfloat16", Uint16Array],
  ["bool", Uint8Array], ["int8", Int8Array], ["int16", Int16Array], ["int32", Int32Array],
  ["int64", BigInt64Array], ["uint8", Uint8Array], ["uint16", Uint16Array], ["uint32", Uint32Array],
  ["uint64", BigUint64Array], ["complex64", Float32Array, 2], ["complex128", Float64Array, 2],
].map(([name, Type, parts = 1]) => ({ name, Type, parts }));

// Where the fields of jaxrt_tensor and jaxrt_port lie, with 32-bit pointers.
const TENSOR = { data: 0, bytes: 4, dtype: 8, rank: 12, shape: 16, size: 80 };
const PORT = { name: 0, dtype: 4, rank: 8, shape: 16, timeAxis: 80, delay: 88, size: 96 };
const MOST_AXES = 8;

class Engine {
  constructor(module) {
    this.c = module;
  }

  // Growing the memory detaches every view of it, so none is kept.
  get view() {
    return new DataView(this.c.HEAPU8.buffer);
  }

  int(at) {
    return this.view.getInt32(at, true);
  }

  long(at) {
    return Number(this.view.getBigInt64(at, true));
  }

  shape(at, layout) {
    return Array.from({ length: this.int(at + layout.rank) }, (_, i) => this.long(at + layout.shape + 8 * i));
  }

  check(status) {
    if (status) throw new Error(this.c.UTF8ToString(this.c._jaxrt_last_error()));
  }

  allocate(bytes) {
    const at = bytes < 2 ** 31 ? this.c._malloc(bytes || 1) : 0;
    if (!at) throw new Error(`WebAssembly has no room for ${bytes} more bytes.`);
    return at;
  }

  // Calls `work(allocate)`, and frees the zeroed memory that it asked for.
  scoped(work) {
    const held = [];
    try {
      return work((bytes) => {
        const at = this.allocate(bytes);
        held.push(at);
        this.c.HEAPU8.fill(0, at, at + bytes);
        return at;
      });
    } finally {
      for (const at of held) this.c._free(at);
    }
  }

  // The handle that `call(place)` leaves at a place.
  handle(call) {
    return this.scoped((allocate) => {
      const place = allocate(4);
      this.check(call(place));
      return this.int(place);
    });
  }
}

/** Opens a bundle from an ArrayBuffer or a Uint8Array, and verifies its weights. */
export async function open(buffer) {
  const engine = new Engine(await instantiate());
  const bytes = new Uint8Array(buffer);
  const at = Math.ceil(engine.allocate(bytes.length + 64) / 64) * 64;
  engine.c.HEAPU8.set(bytes, at);
  const handle = engine.handle((place) => engine.c._jaxrt_open_memory(at, bytes.length, place));
  engine.check(engine.c._jaxrt_verify(handle));
  return new Bundle(engine, handle);
}

class Bundle {
  constructor(engine, handle) {
    const { c } = engine;
    Object.assign(this, { engine, handle });
    this.notes = JSON.parse(c.UTF8ToString(c._jaxrt_notes(handle)));
    this.pulse = Number(c._jaxrt_pulse(handle));
    /** For each set of sizes, { inputs, outputs }: arrays of { name, dtype, shape, timeAxis, delay }. */
    this.variants = Array.from({ length: c._jaxrt_variant_count(handle) }, (_, variant) => ({
      inputs: this.#ports(c._jaxrt_input, c._jaxrt_input_count(handle), variant),
      outputs: this.#ports(c._jaxrt_output, c._jaxrt_output_count(handle), variant),
    }));
  }

  session() {
    const { engine } = this;
    return new Session(this, engine.handle((place) => engine.c._jaxrt_start(this.handle, 1, place)));
  }

  #ports(describe, count, variant) {
    const { engine } = this;
    return Array.from({ length: count }, (_, index) =>
      engine.scoped((allocate) => {
        const at = allocate(PORT.size);
        engine.check(describe(this.handle, variant, index, at));
        return {
          name: engine.c.UTF8ToString(engine.int(at + PORT.name)),
          dtype: DTYPES[engine.int(at + PORT.dtype) - 1].name,
          shape: engine.shape(at, PORT),
          timeAxis: engine.int(at + PORT.timeAxis),
          delay: engine.long(at + PORT.delay),
        };
      }),
    );
  }
}

class Session {
  constructor(bundle, handle) {
    Object.assign(this, { bundle, handle, engine: bundle.engine, c: bundle.engine.c });
  }

  run(...inputs) {
    return this.#call(inputs, (given, wanted) => this.c._jaxrt_run(this.handle, given, wanted));
  }

  /** For an input without a time axis, null means "as before". */
  push(...inputs) {
    return this.#call(inputs, (given, wanted) => this.c._jaxrt_push(this.handle, given, wanted));
  }

  flush() {
    return this.#call(null, (_, wanted) => this.c._jaxrt_flush(this.handle, wanted));
  }

  reset() {
    this.engine.check(this.c._jaxrt_reset(this.handle));
  }

  stop() {
    this.c._jaxrt_stop(this.handle);
    this.handle = 0;
  }

  #call(inputs, call) {
    const { engine, bundle } = this;
    const ports = bundle.variants[0];
    if (inputs && inputs.length !== ports.inputs.length) {
      throw new Error(`the bundle takes ${ports.inputs.length} inputs, and was given ${inputs.length}.`);
    }
    return engine.scoped((allocate) => {
      const given = allocate(TENSOR.size * ports.inputs.length);
      const wanted = allocate(TENSOR.size * ports.outputs.length);
      let length = 0;
      inputs?.forEach((input, i) => {
        if (!input) return;
        const port = ports.inputs[i];
        this.#give(input, port, given + TENSOR.size * i, allocate);
        const frames = input.shape[port.timeAxis];
        if (frames > 0) length = Math.ceil((frames * bundle.pulse) / port.shape[port.timeAxis]);
      });
      ports.outputs.forEach((_, i) => {
        const bytes = this.c._jaxrt_output_bytes(bundle.handle, i, BigInt(length)) >>> 0;
        this.#point(wanted + TENSOR.size * i, allocate(bytes), bytes);
      });
      engine.check(call(given, wanted));
      return ports.outputs.map((_, i) => this.#take(wanted + TENSOR.size * i));
    });
  }

  #point(at, data, bytes) {
    this.engine.view.setUint32(at + TENSOR.data, data, true);
    this.engine.view.setUint32(at + TENSOR.bytes, bytes, true);
  }

  #give({ data, shape }, port, at, allocate) {
    const code = DTYPES.findIndex(({ name }) => name === port.dtype);
    const { Type } = DTYPES[code];
    if (!(data instanceof Type) || !Array.isArray(shape) || shape.length > MOST_AXES) {
      throw new Error(`${port.name} must be { data: ${Type.name}, shape: up to ${MOST_AXES} sizes }.`);
    }
    const place = allocate(data.byteLength);
    this.c.HEAPU8.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), place);
    this.#point(at, place, data.byteLength);
    const { view } = this.engine;
    view.setInt32(at + TENSOR.dtype, code + 1, true);
    view.setInt32(at + TENSOR.rank, shape.length, true);
    shape.forEach((size, i) => view.setBigInt64(at + TENSOR.shape + 8 * i, BigInt(size), true));
  }

  #take(at) {
    const { Type, parts } = DTYPES[this.engine.int(at + TENSOR.dtype) - 1];
    const shape = this.engine.shape(at, TENSOR);
    const size = shape.reduce((a, b) => a * b, parts);
    return { data: new Type(this.c.HEAPU8.buffer, this.engine.int(at + TENSOR.data), size).slice(), shape };
  }
}
