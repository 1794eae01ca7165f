"""`python -m prims`."""

import sys

from prims.cli import main

if __name__ == "__main__":
    sys.exit(main())
