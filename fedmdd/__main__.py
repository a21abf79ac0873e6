"""The entry point of `python -m fedmdd`."""

from fedmdd.cli import main

if __name__ == "__main__":
    main()
