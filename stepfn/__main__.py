"""`python -m stepfn`."""

import argparse
import sys


def run_demo() -> None:
    try:
        from .demo import main
    except ModuleNotFoundError as error:
        sys.exit(f"The demo needs the module {error.name}. Install it with: pip install scikit-learn tqdm")
    main()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stepfn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a digit classifier, and compare its speed with a plain loop's")
    parser.parse_args()
    run_demo()


if __name__ == "__main__":
    main()
