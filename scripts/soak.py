#!/usr/bin/env python3
"""Opens and closes sessions, streams and lanes from many threads, and checks every result and the memory."""

import argparse
import faulthandler
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from flax import nnx

import jaxrt
from jaxrt.models.small import Filter, Tracker, byte_model

LENGTH = 24


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


class Turns:
    """A stateful model, and what the eager one gives for a fixed series of turns."""

    def __init__(self, lanes: int) -> None:
        eager = Tracker(rngs=nnx.Rngs(0))
        self.plan = jaxrt.Plan(eager, "f32[1,4]")
        self.pool = self.plan.pool(lanes)
        self.xs = np.random.default_rng(0).standard_normal((LENGTH, 1, 4), dtype=np.float32)
        self.want = np.stack([eager(x) for x in self.xs])

    def once(self, rng: random.Random) -> None:
        first, second = sorted(rng.sample(range(LENGTH), 2))
        with self.plan.session() as session:
            got = [session.run(x) for x in self.xs[:first]]
            lane = self.pool.open(session.freeze())
        got += [self.pool.run({lane: x})[lane] for x in self.xs[first:second]]
        with self.pool.freeze(lane).unfreeze() as session:
            self.pool.close(lane)
            got += [session.run(x) for x in self.xs[second:]]
        np.testing.assert_allclose(np.stack(got), self.want, atol=1e-4)


class Frames:
    """A sequence model, and what the eager one gives for a fixed sequence."""

    def __init__(self, model: nnx.Module, spec: str, x: np.ndarray, lanes: int) -> None:
        self.plan = jaxrt.Plan(model, spec).pulse("T", 1, capacity=256)
        self.pool, self.x, self.want = self.plan.pool(lanes), x, np.asarray(model(x))

    def once(self, rng: random.Random) -> None:
        head, *rest = np.split(self.x, sorted(rng.choices(range(LENGTH), k=4)), axis=1)
        with self.plan.session() as stream:
            got = [stream.push(head)]
            lane = self.pool.open(stream.freeze())
        got += [self.pool.push({lane: chunk})[lane] for chunk in rest]
        got.append(self.pool.close(lane))
        np.testing.assert_allclose(np.concatenate(got, 1), self.want, atol=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--threads", type=int, default=8)
    options = parser.parse_args()
    rng, lanes = np.random.default_rng(1), options.threads
    subjects = [
        Turns(lanes),
        Frames(Filter(rngs=nnx.Rngs(0)), "f32[1,T,4]", rng.standard_normal((1, LENGTH, 4), "f"), lanes),
        Frames(byte_model(rngs=nnx.Rngs(0)), "i32[1,T]", rng.integers(0, 256, (1, LENGTH)), lanes),
    ]
    for seed in range(150):  # Compiles every program, so that memory can be expected to stay flat.
        subjects[seed % 3].once(random.Random(seed))
    end = time.monotonic() + options.seconds
    faulthandler.dump_traceback_later(options.seconds + 120, exit=True)  # A deadlock ends the process.

    def work(seed: int) -> int:
        rng, rounds = random.Random(seed), 0
        while time.monotonic() < end:
            rng.choice(subjects).once(rng)
            rounds += 1
        return rounds

    with ThreadPoolExecutor(options.threads) as threads:
        jobs, memory = [threads.submit(work, seed) for seed in range(options.threads)], []
        for _ in range(10):
            time.sleep(options.seconds / 10)
            memory.append(resident_megabytes())
        rounds = sum(job.result() for job in jobs)
    print(f"{rounds} rounds, all right. Resident MB at each tenth: {', '.join(f'{m:.0f}' for m in memory)}")
    if memory[-1] > 1.05 * memory[2]:
        sys.exit("memory grew by more than 5%")


if __name__ == "__main__":
    main()
