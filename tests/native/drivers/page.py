"""Uses the built web page in Chromium: `python -m tests.native.drivers.page WEB_FOLDER CASES`."""

import json
import shutil
import struct
import sys
import tempfile
import wave
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

from tests.native.drivers.browser import browsing, serving

STATE = "document.querySelector('#status')?.dataset.state"
MARKUP = "<img src=x onerror=document.title=1>"

# The wrapper alone: two sizes, "as before", an output without a time axis, and a call that is refused.
WRAPPER = """(async (x, voice) => {
  const { open } = await import("./jaxrt.js");
  const stream = (await open(await (await fetch("recurrent.jaxrt")).arrayBuffer())).session();
  const tensor = (array, shape) => ({ data: new Float32Array(array.flat(2)), shape });
  const chunk = (first, end) => tensor(x.map((lane) => lane.slice(first, end)), [3, end - first, 6]);
  const calls = [stream.push(chunk(0, 9), tensor(voice, [3, 3]))];
  let error;
  try { stream.push(tensor([1, 2], [2]), null); } catch (thrown) { error = thrown.message; }
  calls.push(stream.push(chunk(9, x[0].length), null), stream.flush());
  return [error, calls.map((outputs) => outputs.map(({ data, shape }) => [[...data], shape]))];
})"""


def assert_close(got, want):
    assert got.shape == want.shape, (got.shape, want.shape)
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())


def write_wav(path, samples, channels):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, 16000, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").repeat(channels).tobytes())


def visit(tab, site, **query):
    tab.evaluate("document.body?.replaceChildren()")
    tab.send("Page.navigate", url=f"{site}/?{urlencode(query)}")
    tab.wait_for(STATE)


def outcome(tab):
    tab.wait_for(f"['done', 'failed'].includes({STATE})")
    return tab.evaluate("document.querySelector('#status').textContent")


def run_picked(tab, bundle, sound):
    tab.pick("#bundle", bundle)
    tab.pick("#sound", sound)
    tab.evaluate("document.querySelector('#run').click()")
    return outcome(tab)


def assert_result(tab, status, want):
    assert status.startswith(f"Streamed {want.size} samples at 16000 Hz"), status
    saved = "fetch(document.querySelector('#save').href).then((r) => r.arrayBuffer())"
    data = bytes(tab.evaluate(f"{saved}.then((buffer) => [...new Uint8Array(buffer)])"))
    assert_close(np.frombuffer(data, "<f4", offset=44), want)
    assert struct.unpack_from("<HHI", data, 20) == (3, 1, 16000)
    assert abs(tab.wait_for("document.querySelector('#after').duration || 0") - want.size / 16000) < 1e-3


def check(tab, site, folder):
    x, want = (array[0] for array in np.load(folder / "equalizer.npz").values())
    bundle, mono, stereo = folder / "equalizer.jaxrt", folder / "mono.wav", folder / "stereo.wav"
    write_wav(mono, x, 1)
    write_wav(stereo, x, 2)
    (cut := folder / "cut.jaxrt").write_bytes(bundle.read_bytes()[:-8])

    visit(tab, site, bundle=bundle.name, sound=mono.name)
    assert_result(tab, outcome(tab), want)

    visit(tab, site)
    assert "cut short" in run_picked(tab, cut, mono)
    assert "not a WAV file" in run_picked(tab, bundle, bundle)
    assert "from samples to samples" in run_picked(tab, folder / "recurrent.jaxrt", mono)
    assert_result(tab, run_picked(tab, bundle, stereo), want)

    visit(tab, site, bundle=MARKUP, sound=mono.name)
    assert f"cannot fetch {MARKUP}: status 404" in outcome(tab)
    assert tab.evaluate("document.images.length") == 0
    visit(tab, site, bundle=f"{site.replace('127.0.0.1', 'localhost')}/{bundle.name}", sound=mono.name)
    assert "is not on this site" in outcome(tab)

    x, voice, want, gain = np.load(folder / "recurrent.npz").values()
    error, calls = tab.evaluate(f"{WRAPPER}({json.dumps(x.tolist())}, {json.dumps(voice.tolist())})")
    assert "do not fit" in error
    assert_close(np.concatenate([np.reshape(*frames) for frames, _ in calls], 1), want)
    assert_close(np.reshape(*calls[-1][1]), gain)


def main(web, cases):
    with tempfile.TemporaryDirectory() as folder:
        for source in (web, cases):
            shutil.copytree(source, folder, dirs_exist_ok=True)
        with serving(folder) as site, browsing() as tab:
            check(tab, site, Path(folder))
    print("The page gives the model's results from fetched and picked files, and reports bad ones as text")


if __name__ == "__main__":
    main(*sys.argv[1:])
