"""`python -m boundprop`."""

from boundprop.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
