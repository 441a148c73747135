"""`python -m schedsvc` is the `schedsvc` command."""

from schedsvc.cli.main import main

if __name__ == "__main__":
    main()
