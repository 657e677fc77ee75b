"""`python -m eagerly.tools` is the `eagerly` command."""

import sys

from .cli import main

sys.exit(main())
