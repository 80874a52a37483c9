// Streams a WAV file through a bundle from samples to samples. What comes from a file is only shown as text.
import { open } from "./jaxrt.js";
import { readWav, writeWav } from "./wav.js";

const CHUNK = 512; // Samples in a push, rounded up to whole pulses.
const element = (id) => document.getElementById(id);

function say(state, text) {
  element("status").dataset.state = state;
  element("status").textContent = text;
}

// The file that the user picked, or else the one that the page's address names.
async function bytesOf(id) {
  const [file] = element(id).files;
  if (file) return file.arrayBuffer();
  const name = new URLSearchParams(location.search).get(id);
  if (!name) throw new Error(`pick a ${id} first.`);
  const address = new URL(name, location.href);
  if (address.origin !== location.origin) throw new Error(`${name} is not on this site. Pick it instead.`);
  const response = await fetch(address);
  if (!response.ok) throw new Error(`cannot fetch ${name}: status ${response.status}.`);
  return response.arrayBuffer();
}

function isSound({ dtype, shape, timeAxis }) {
  return dtype === "float32" && timeAxis >= 0 && shape.every((size, axis) => axis === timeAxis || size === 1);
}

async function filter(bundle, samples) {
  const suits = (ports) => ports.length === 1 && isSound(ports[0]);
  const variant = bundle.variants.find(({ inputs, outputs }) => suits(inputs) && suits(outputs));
  if (!variant) {
    const { signature } = bundle.notes;
    throw new Error(`this page needs a stream from samples to samples, and the bundle takes ${signature}.`);
  }
  const [{ shape, timeAxis }] = variant.inputs, [output] = variant.outputs;
  const pulse = shape[timeAxis], step = Math.ceil(CHUNK / pulse) * pulse;
  const padded = new Float32Array(Math.ceil(samples.length / pulse) * pulse);
  padded.set(samples);

  const stream = bundle.session(), parts = [];
  for (let at = 0, shown = performance.now(); at < padded.length; at += step) {
    const data = padded.subarray(at, at + step);
    parts.push(stream.push({ data, shape: shape.with(timeAxis, data.length) })[0].data);
    if (performance.now() - shown > 50) {
      element("progress").value = at / padded.length;
      await new Promise((resolve) => setTimeout(resolve));
      shown = performance.now();
    }
  }
  parts.push(stream.flush()[0].data);
  stream.stop();
  const ratio = output.shape[output.timeAxis] / pulse;
  const whole = new Float32Array(await new Blob(parts).arrayBuffer());
  return { ratio, result: whole.subarray(0, Math.ceil(samples.length * ratio)) };
}

function offer(id, rate, samples) {
  URL.revokeObjectURL(element(id).src);
  element(id).src = URL.createObjectURL(writeWav(rate, samples));
}

async function run() {
  element("run").disabled = element("results").hidden = true;
  element("progress").value = 0;
  say("running", "Running…");
  try {
    const bundle = await open(await bytesOf("bundle"));
    const { rate, samples } = readWav(await bytesOf("sound"));
    const { ratio, result } = await filter(bundle, samples);
    offer("before", rate, samples);
    offer("after", Math.round(rate * ratio), result);
    element("save").href = element("after").src;
    element("results").hidden = false;
    element("progress").value = 1;
    say("done", `Streamed ${samples.length} samples at ${rate} Hz through ${bundle.notes.signature}.`);
  } catch (error) {
    say("failed", `Error: ${error.message}`);
  }
  element("run").disabled = false;
}

element("run").addEventListener("click", run);
say("ready", "Pick a bundle and a sound.");
const query = new URLSearchParams(location.search);
if (query.has("bundle") && query.has("sound")) run();
