import sys

from rlvr_kit.cli import main

sys.exit(main())
