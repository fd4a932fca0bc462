"""`python -m tilewright`, which is also how torchrun starts the command."""

import sys

from tilewright.cli import main

if __name__ == "__main__":
    sys.exit(main())
