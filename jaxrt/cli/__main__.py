"""`python -m jaxrt.cli`, which is the `jaxrt` command."""

from jaxrt.cli import main

main()
