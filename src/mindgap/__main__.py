"""`python -m mindgap` is the `mindgap` command."""

from mindgap.cli.main import main

if __name__ == "__main__":
    main()
