"""Measures jaxrt beside its peers. See `--help`, and docs/benchmarks.md for the method."""

from benchmarks.command import main

if __name__ == "__main__":
    raise SystemExit(main())
