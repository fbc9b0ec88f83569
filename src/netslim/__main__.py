"""`python -m netslim`, which is also what `torchrun -m netslim` starts."""

import sys

from netslim.cli import main

if __name__ == "__main__":
    sys.exit(main())
