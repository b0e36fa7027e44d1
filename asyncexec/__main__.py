import sys

from asyncexec.cli.main import main

sys.exit(main())
