"""`python -m gemmgen` is the `gemmgen` command."""

from gemmgen.cli.main import main

main()
