"""`python -m lmaudit.cli COMMAND ...`, for launchers such as torchrun."""

import sys

from lmaudit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
