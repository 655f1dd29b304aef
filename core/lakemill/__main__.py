"""`python -m lakemill`."""

from lakemill.cli.main import main

main()
