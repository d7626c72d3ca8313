"""The entry point of ``python -m sage_svm``."""

import sys

from sage_svm.cli import main

if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(main())
